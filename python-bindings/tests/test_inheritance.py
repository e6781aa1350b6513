"""Workers follow `install()` and `set_config`, however they are started."""

import pytest

PROGRAM = """
import multiprocessing, os, subprocess, sys, ferrolane
from concurrent.futures import ProcessPoolExecutor

def state():
    return ferrolane.enabled(), *ferrolane.get_config().values()

def say():
    print(*state(), flush=True)

def route():
    from sklearn.linear_model import Ridge
    with ferrolane.profile() as profile:
        Ridge().fit([[1], [2]], [1, 2])
    return profile.calls[0].route

def run(process):
    process.start()
    process.join()

def in_a_child(target=say):
    run(context.Process(target=target))

context = multiprocessing.get_context(sys.argv[1])
{top}
if __name__ == "__main__":
"""

each_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


@pytest.fixture
def output(python, tmp_path):
    """The lines that the program prints, given the body of its main block."""

    def run(method, body, top="", launcher=(), **variables):
        (tmp_path / "program.py").write_text(PROGRAM.format(top=top) + body)
        done = python(*launcher, "program.py", method, FERROLANE_THREADS="7", **variables)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


@each_method
def test_pools_and_executors_follow(method, output):
    body = """
    ferrolane.install()
    ferrolane.set_config(device="cpu", threads=1)
    with context.Pool(1) as pool:
        print(*pool.apply(state), pool.apply(route), flush=True)
    with ProcessPoolExecutor(1, context) as executor:
        print(*executor.submit(state).result())"""
    assert output(method, body) == ["True cpu 1 cpu", "True cpu 1"]


@each_method
def test_each_worker_gets_the_state_at_its_start(method, output):
    body = """
    in_a_child()
    early = context.Process(target=say)
    ferrolane.set_config(threads=3)
    ferrolane.install()
    run(early)
    ferrolane.set_config(device="cpu")
    in_a_child(in_a_child)
    ferrolane.uninstall()
    try:
        ferrolane.set_config(threads=0)
    except ValueError:
        in_a_child()"""
    assert output(method, body) == ["False auto 7", "True auto 3", "True cpu 3", "False cpu 3"]


@each_method
def test_later_calls_overrule_the_main_module_that_a_worker_imports(method, output):
    top = "ferrolane.install(); ferrolane.set_config(threads=2)"
    body = """
    in_a_child()
    ferrolane.uninstall()
    ferrolane.set_config(threads=4)
    in_a_child()"""
    assert output(method, body, top) == ["True auto 2", "False auto 4"]


@each_method
def test_uninstalling_overrules_the_launcher(method, output):
    # The result's class is found through multiprocessing's note of the main module.
    body = """
    with context.Pool(1) as pool:
        print(type(pool.apply(Result)) is Result, *pool.apply(state), flush=True)
    ferrolane.uninstall()
    in_a_child()"""
    lines = output(method, body, "class Result: pass", ["-m", "ferrolane"])
    assert lines == ["True True auto 7", "False auto 7"]


def test_joblib_workers_follow_and_keep_their_share_of_the_threads(output):
    body = """
    import joblib
    del os.environ["FERROLANE_THREADS"]
    ferrolane.install()
    ferrolane.set_config(device="cpu")
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        print(*joblib.Parallel(2)([joblib.delayed(state)()])[0])"""
    assert output("spawn", body) == ["True cpu 1"]


def test_other_subprocesses_do_not_follow(output):
    body = """
    import sklearn  # This sets variables of its own, for OpenMP.
    before = dict(os.environ)
    ferrolane.install()
    ferrolane.set_config(device="cpu", threads=1)
    subprocess.run([sys.executable, "-c", "import program; program.say()", "spawn"])
    print(os.environ == before)"""
    assert output("spawn", body) == ["False auto 7", "True"]
