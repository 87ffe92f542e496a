// monitord's plugin for opencode. `monitord install opencode` writes it and `monitord uninstall opencode`
// removes it. It tells commands which session runs them, keeps a journal of turns for the daemon to read, and
// starts a turn for each prompt that the daemon leaves. It never waits for monitord, and no fault in it
// reaches opencode.
import { spawn } from "node:child_process"
import fs from "node:fs"
import os from "node:os"
import path from "node:path"

const SETUP = {} // Filled in by `monitord install`.

const ROOT = path.join(process.env.XDG_STATE_HOME || path.join(os.homedir(), ".local/state"), "opencode/monitord")
const JOURNALS = path.join(ROOT, "journals")
const KEEP_JOURNALS_MS = 7 * 86400_000
const LONGEST_TEXT = 65536
const LONGEST_RESULT = 4096

const safely = (hook) => async (...args) => {
  try {
    return await hook(...args)
  } catch {}
}

const ends = (text = "", limit) =>
  (text.length <= limit ? text : `${text.slice(0, limit / 2)}\n…\n${text.slice(-limit / 2)}`).toWellFormed()

function alive(pid) {
  try {
    return process.kill(pid, 0)
  } catch (error) {
    return error.code === "EPERM"
  }
}

function sweep() {
  for (const name of fs.readdirSync(path.join(ROOT, "open")))
    if (!alive(parseInt(name))) fs.rmSync(path.join(ROOT, "open", name), { recursive: true, force: true })
  for (const name of fs.readdirSync(JOURNALS))
    if (Date.now() - fs.statSync(path.join(JOURNALS, name)).mtimeMs > KEEP_JOURNALS_MS)
      fs.rmSync(path.join(JOURNALS, name), { force: true })
}

const matches = (pattern, name) =>
  new RegExp(`^${pattern.replace(/[.+^${}()|[\]\\]/g, "\\$&").replaceAll("*", ".*").replaceAll("?", ".")}$`).test(name)

const rulesOf = ({ permission = {} }) => Object.entries(typeof permission === "string" ? { "*": permission } : permission)

// What the rules say of a tool as a whole. The last that matches wins, and one for some inputs only means "ask".
function actionFor(rules, tool) {
  let action = "allow"
  for (const [, rule] of rules.filter(([pattern]) => matches(pattern, tool)))
    for (const [input, each] of typeof rule === "string" ? [["*", rule]] : Object.entries(rule))
      if (input === "*") action = each
      else if (each !== "allow" && action === "allow") action = "ask"
  return action
}

// opencode lets MCP tools run unasked. Where the shell is restricted, they must be too, or they would be a way
// round it. `inherited` are the rules that come before the owner's own. Nothing that was denied becomes allowed.
function guard(owner, inherited = []) {
  const own = rulesOf(owner)
  const rules = [...inherited, ...own]
  const shell = actionFor(rules, "bash")
  if (shell === "allow" && actionFor(rules, "monitord_*") === "allow") return
  const aboutMonitord = ([pattern]) => pattern.startsWith("monitord")
  const names = (someRules, tool) => someRules.some((rule) => aboutMonitord(rule) && matches(rule[0], tool))
  // What the person said of monitord holds, except for an agent to which they gave other rules for the shell.
  const decisive = shell === actionFor(inherited, "bash") ? rules : own

  function guarded(tool) {
    const action = actionFor(rules, tool)
    if (action === "deny") return action
    if (SETUP.safeTools.includes(tool)) return names(rules, tool) ? action : "allow"
    return names(decisive, tool) || shell === "allow" ? action : shell
  }

  const tools = ["monitord_*", ...rules.filter(aboutMonitord).map(([pattern]) => pattern), ...SETUP.safeTools]
  owner.permission = Object.fromEntries([
    ...own.filter((rule) => !aboutMonitord(rule)),
    ...tools.map((tool) => [tool, guarded(tool)]),
  ])
}

export const Monitord = async ({ client, directory }) => {
  const folder = path.join(ROOT, "open", `${process.pid}-${crypto.randomUUID()}`)
  const sessions = {}
  const parents = new Map()
  const logged = new Set()
  const notes = new Map() // What a hook had to tell the model, by session, until its next prompt.

  function publish() {
    const draft = path.join(folder, "draft")
    fs.writeFileSync(draft, JSON.stringify({ pid: process.pid, directory, sessions }), { mode: 0o600 })
    fs.renameSync(draft, path.join(folder, "state.json"))
  }

  function journal(id, record) {
    fs.appendFileSync(path.join(JOURNALS, `${id}.jsonl`), JSON.stringify(record) + "\n", { mode: 0o600 })
  }

  function setStatus(id, status) {
    if ((sessions[id] ?? "idle") === status) return
    journal(id, { type: status === "busy" ? "begin" : "idle" })
    sessions[id] = status
    publish()
    logged.clear()
    hook(id)
  }

  // The same JSON goes in and out as with the other agents' hooks.
  function hook(id, event = {}) {
    const [program, ...args] = SETUP.monitord
    const env = { ...process.env, OPENCODE_SESSION_ID: id }
    const child = spawn(program, [...args, "hook", "opencode"], { env, stdio: ["pipe", "pipe", "ignore"] })
    child.on("error", () => {}).unref()
    child.stdout?.on("data", safely((data) => notes.set(id, JSON.parse(data).hookSpecificOutput.additionalContext)))
    child.stdin?.on("error", () => {}).end(JSON.stringify({ session_id: id, ...event }))
  }

  // A sub-agent has a session of its own, but `self` is the one that the person sees.
  async function rootOf(id) {
    if (!parents.has(id)) parents.set(id, (await client.session.get({ path: { id } })).data?.parentID)
    return parents.get(id) ? rootOf(parents.get(id)) : id
  }

  async function deliver(name) {
    if (!name?.endsWith(".prompt")) return
    const id = name.slice(0, -".prompt".length)
    const { data: session } = await client.session.get({ path: { id } })
    if (!session) return
    const text = fs.readFileSync(path.join(folder, name), "utf8")
    fs.unlinkSync(path.join(folder, name)) // This fails if the daemon has taken the prompt back.
    const toast = { message: `monitord continues "${session.title}"`, variant: "info" }
    if (!sessions[id]) safely(() => client.tui.showToast({ body: toast }))()
    // Left out, the agent would be the default one, which may be allowed more.
    const model = session.model && { providerID: session.model.providerID, modelID: session.model.id }
    const body = { agent: session.agent, model, variant: session.model?.variant, parts: [{ type: "text", text }] }
    await client.session.promptAsync({ path: { id }, body })
  }

  function record(part) {
    const { state } = part
    if (part.type === "text" && part.time?.end) return { type: "text", part: { text: ends(part.text, LONGEST_TEXT) } }
    if (part.type === "step-finish") return { type: "step_finish", part: { tokens: part.tokens, cost: part.cost } }
    if (part.type !== "tool" || !["completed", "error"].includes(state.status)) return
    const input = JSON.stringify(state.input).length <= LONGEST_RESULT ? state.input : {}
    const [output, error] = [ends(state.output, LONGEST_RESULT), ends(state.error, LONGEST_RESULT)]
    return { type: "tool_use", part: { tool: part.tool, state: { input, output, error } } }
  }

  let watcher
  await safely(() => {
    for (const each of [folder, JOURNALS]) fs.mkdirSync(each, { recursive: true, mode: 0o700 })
    watcher = fs.watch(folder, { persistent: false }, safely((_, name) => deliver(name))).on("error", () => {})
  })()
  await safely(publish)()
  await safely(sweep)()

  return {
    config: safely((config) => {
      const inherited = rulesOf(config)
      guard(config)
      for (const agent of Object.values(config.agent ?? {})) guard(agent, inherited)
      // Last, so that a fault above leaves the agent without the tools, and not with unguarded ones.
      const server = { type: "local", command: [...SETUP.monitord, "mcp", "--agent", "opencode"] }
      config.mcp = { monitord: server, ...config.mcp }
    }),
    "shell.env": safely(async ({ sessionID }, output) => {
      if (sessionID) output.env.OPENCODE_SESSION_ID = await rootOf(sessionID)
    }),
    // All sessions share one MCP server, and a call does not say which of them makes it.
    "tool.execute.before": safely(async ({ tool, sessionID }, output) => {
      if (!tool.startsWith("monitord_")) return
      delete output.args._opencodeSession
      output.args._opencodeSession = await rootOf(sessionID)
    }),
    "chat.message": safely(async ({ sessionID }, { message, parts }) => {
      if ((await rootOf(sessionID)) !== sessionID) return
      setStatus(sessionID, "busy")
      const text = parts.find((part) => part.type === "text")?.text ?? ""
      const start = text.slice(0, 100).toWellFormed() // Enough to tell whose prompt it is.
      journal(sessionID, { type: "prompt", text: start, agent: message.agent, model: message.model, directory })
      if (notes.has(sessionID) && parts.length) {
        const id = `${parts.at(-1).id}m` // Parts are ordered by id.
        parts.push({ id, sessionID, messageID: message.id, type: "text", synthetic: true, text: notes.get(sessionID) })
        notes.delete(sessionID)
      }
      hook(sessionID, { hook_event_name: "UserPromptSubmit", prompt: start })
    }),
    event: safely(({ event: { type, properties } }) => {
      const id = properties.sessionID
      if (!sessions[id]) return
      if (type === "session.status") setStatus(id, properties.status.type === "idle" ? "idle" : "busy")
      if (type === "session.error") {
        const { name, data: { message, statusCode } = {} } = properties.error
        journal(id, { type: "error", error: { name, data: { message, statusCode } } })
      }
      const found = type === "message.part.updated" && !logged.has(properties.part.id) && record(properties.part)
      if (found) {
        logged.add(properties.part.id)
        journal(id, found)
      }
    }),
    dispose: safely(() => {
      watcher?.close()
      fs.rmSync(folder, { recursive: true, force: true })
    }),
  }
}
