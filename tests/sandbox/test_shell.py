"""Which programs a command's text names, against what bash really runs."""

import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from monitord.process.sandbox_shell import literal_words, programs_of


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("gh pr checks 1 || exit 1", {"gh", "exit"}),
        ('test "$(gh run view "$RUN" --json status -q .status)" = completed', {"test", "gh"}),
        ("until curl -fsS -o /dev/null http://localhost:8000/#a 2>&1; do sleep 1; done", {"curl", "sleep"}),
        ("state=$(curl x | jq -r '.a; b')\nif [ $state = ok ]; then exit; fi", {"curl", "jq", "[", "exit"}),
        ("curl x && make test", {"curl", "make"}),
        ("./curl x", {"./curl"}),
        ("PATH=. curl x", {"PATH=."}),
        (">out make curl", {"make"}),
        ("curl x \\\n  -s", {"curl"}),
        *[(it, None) for it in ("curl `make`", "curl <(make)", "curl & make", "(make)", "curl $((x))")],
        *[
            (it, None)
            for it in ("curl ${x:-$(make)}", "curl <<E\n$(make)\nE", "curl #'\nmake #'", "curl $'x'")
        ],
        *[(it, None) for it in ("curl() { make; }; curl", "curl 'x", "cu\\\nrl", "curl " + "x" * 5000)],
    ],
)
def test_programs_of(script, found):
    assert programs_of(script) == found


def test_literal_words():
    assert literal_words(" monitord pr-checks 'a;b' --repo=o/r\n") == [
        "monitord",
        "pr-checks",
        "a;b",
        "--repo=o/r",
    ]
    for rest in ("; x", "\nx", " && x", " | x", " >x", " $x", ' "$(x)"', " `x`", " *", " ~", " #x", " 'x"):
        assert literal_words(f"monitord pr-checks 1{rest}") is None


PIECES = [
    *"  \n;|&'\"\\#$(){}<>`=!",
    "$(",
    "&&",
    "a=",
    "if ",
    "then ",
    "fi",
    "2>&1",
    "\\\n",
    "evil",
    " evil ",
    "ok ",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map(lambda pieces: "ok " + "".join(pieces)))
@example('ok "$(evil)"')
def test_bash_runs_no_program_that_was_not_found(tmp_path_factory, script):
    if (found := programs_of(script)) is not None and found <= {"ok"}:
        folder = tmp_path_factory.mktemp("shell")
        prelude = "ok() { :; }; evil() { : >ran; }\n"
        subprocess.run(
            ["/bin/bash", "-c", prelude + script], cwd=folder, env={}, input=b"", capture_output=True
        )
        assert not (folder / "ran").exists()
