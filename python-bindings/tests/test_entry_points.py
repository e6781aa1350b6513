"""The ways to turn Ferrolane on with no change to the code."""

import py_compile
from importlib.metadata import version

import pytest

SHOW = """\
import atexit, pickle, sys
class Local: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Local()))).__name__))
print(__name__, sys.argv, sys.path[0], globals().get("__file__"), __spec__ and __spec__.name)
if "raise" in sys.argv: raise KeyError("boom")
sys.exit(3)
"""

PREDICT = """\
from sklearn.linear_model import Lars
model = Lars().fit([[0.0], [1.0]], [0.0, 1.0])
for _ in range(3):
    model.predict([[2.0]])
"""

IN_WORKERS = """\
import multiprocessing, joblib
def route(_):
    import ferrolane
    from sklearn.cluster import KMeans
    with ferrolane.profile() as profile:
        KMeans(1).fit([[1.0]]).predict([[1.0]])
    return profile.calls[-1].route
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(route, [0]), *joblib.Parallel(2)([joblib.delayed(route)(0)]))
"""


@pytest.mark.parametrize(
    "words",
    [
        ["folder/show.py", "-v", "--profile", "a b"],
        ["folder/show.py", "raise"],
        ["-m", "folder.show", "--device", "x"],
        ["-mfolder.show", "raise"],
        ["-c", SHOW, "-h"],
        ["folder", "x"],
        ["-", "x"],
        [],
        ["-m", "no_such_module"],
    ],
    ids=lambda words: " ".join(words)[:24],
)
def test_a_program_runs_as_under_plain_python(words, python, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("show.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(SHOW)
    plain, ours = python(*words, stdin=SHOW), python("-m", "ferrolane", *words, stdin=SHOW)
    assert plain.returncode in (1, 3)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_a_script_may_be_saved_with_a_mark_and_windows_line_ends(python, tmp_path):
    (tmp_path / "s.py").write_bytes("\ufeffprint('é')\r\nprint(2)\r\n".encode())
    done = python("-m", "ferrolane", "--line-profile", "s.py")
    assert (done.stdout, done.stderr.count("print(")) == ("é\n2\n", 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "tpu", "-c", "1"], "use auto, cpu, gpu or gpu:N"),
        (["--allocator=rmm", "-c", "1"], "use one of pool, managed-pool"),
        (["missing.py"], "No such file or directory: 'missing.py'"),
        (["-m"], "argument expected for the -m option"),
    ],
)
def test_a_bad_command_line_gets_one_line(words, message, python):
    done = python("-m", "ferrolane", *words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_verbose_profile_and_line_profile(python, tmp_path):
    (tmp_path / "train.py").write_text(PREDICT + "raise SystemExit(5)\n")
    done = python(
        "-m", "ferrolane", "-v", "--device", "cpu", "--profile", "--line-profile", "train.py"
    )
    lines = [" ".join(line.split()) for line in done.stderr.splitlines()]
    assert (done.returncode, done.stdout) == (5, "")
    assert sum(line.startswith("ferrolane: Lars.predict took") for line in lines) == 3
    assert any(
        line.startswith("4 ") and line.endswith("3 cpu model.predict([[2.0]])") for line in lines
    )
    assert lines[-2].startswith("Lars.predict 3 ")
    assert lines[-2].endswith("cpu the device setting asks for it")
    assert lines[-1] == "3 of 3 calls were native."
    assert sum(line.startswith("Total wall time: ") for line in lines) == 1


def test_the_version_is_printed(python):
    done = python("-m", "ferrolane", "--version")
    assert (done.returncode, done.stdout) == (0, f"ferrolane {version('ferrolane')}\n")


def test_info_says_why_there_is_no_gpu(python):
    text = python(
        "-m", "ferrolane", "--info", CUDA_VISIBLE_DEVICES="", FERROLANE_THREADS="3"
    ).stdout
    facts = {line[:12].strip(): line[12:] for line in text.splitlines()}
    assert (facts["threads"], facts["allocator"], facts["enabled"]) == ("3", "pool", "True")
    assert facts["simd"] in ("avx512", "avx2", "neon", "portable")
    assert "NVIDIA driver" in facts["why no gpu"]


def test_workers_inherit_it(python, tmp_path):
    (tmp_path / "workers.py").write_text(IN_WORKERS)
    assert python("-m", "ferrolane", "workers.py").stdout == "cpu cpu\n"


def test_the_variable_turns_it_on_lazily_and_costs_nothing_when_unset(python):
    loaded = "import sys; print([m for m in ('ferrolane', 'numpy') if m in sys.modules])"
    assert python("-c", loaded).stdout == "[]\n"
    assert python("-c", loaded, FERROLANE_ENABLED="1").stdout == "['ferrolane']\n"
    assert "use 1 or 0" in python("-c", "", FERROLANE_ENABLED="maybe").stderr
    for value, calls in [("1", 3), ("0", 0)]:
        log = python("-c", PREDICT, FERROLANE_ENABLED=value, FERROLANE_LOG="debug").stderr
        assert log.count("Lars.predict took") == calls


def test_the_pytest_plugin(python, tmp_path):
    (tmp_path / "test_it.py").write_text(f"def test_it():\n    exec({PREDICT!r})\n")
    done = python("-m", "pytest", "-p", "ferrolane")
    assert done.returncode == 0
    assert "3 of 3 calls were native." in done.stdout


def test_the_ipython_extension(python):
    pytest.importorskip("IPython")
    program = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext ferrolane")
shell.run_cell("%%ferrolane.profile\\n" + {PREDICT!r})
print("model" in shell.user_ns, shell.run_cell("%%ferrolane.profile\\n1 / 0").success)"""
    output = python("-c", program, IPYTHONDIR=".").stdout
    assert "3 of 3 calls were native." in output
    assert output.count("Total wall time: ") == 2
    assert output.endswith("True False\n")


@pytest.mark.parametrize("before", [None, "0", "1"])
def test_unloading_the_extension_restores_the_users_variable(before, python):
    pytest.importorskip("IPython")
    program = """
import os, IPython
IPython.InteractiveShell.instance().run_cell("%load_ext ferrolane\\n%unload_ext ferrolane")
print(os.environ.get("FERROLANE_ENABLED"))"""
    variables = {"FERROLANE_ENABLED": before} if before else {}
    assert python("-c", program, IPYTHONDIR=".", **variables).stdout == f"{before}\n"


def test_a_compiled_script_that_sets_its_own_variables(python, tmp_path):
    (tmp_path / "s.py").write_text("""
import os; os.environ["FERROLANE_THREADS"] = "5"
import ferrolane, sklearn, threadpoolctl
print(ferrolane.get_config()["threads"])
with threadpoolctl.threadpool_limits(1):
    print(ferrolane.get_config()["threads"])""")
    py_compile.compile(tmp_path / "s.py", tmp_path / "s.pyc")
    assert python("-m", "ferrolane", "s.pyc").stdout == "5\n1\n"
