"""The command in a process of its own: its text, its signals, its locks and its port."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import openai
import psutil
import pytest
from files.mock_hub import FIRST, REPO, Handler
from portable import COMMAND, IS_WINDOWS, on_windows, run, started, until

from kvdecode import LLM, platforms
from kvdecode.cli.model_check import without_private

FEW = ["--max-tokens", "8", "--temperature", "0"]
HI = [{"role": "user", "content": "the café 模型"}]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}


def expected(model, prompt, **settings):
    with LLM(model) as llm:
        return llm.generate(prompt, **{"max_tokens": 8, "temperature": 0} | settings)


@pytest.mark.parametrize("prompt", ["the café 模型 🙂", "*", "~ %SECRET% $SECRET"])
def test_a_prompt_arrives_as_it_was_typed(model, prompt):
    out, err = run("generate", model, prompt, *FEW, SECRET="the dog ate a banana")
    completion = expected(model, prompt)
    assert out == f"{completion.text}\n"
    assert f"tokens: {completion.prompt_tokens} prompt" in err


def test_redirected_text_is_utf_8_whatever_the_code_page(model, folder):
    typed = f"{HI[0]['content']}\r\n/save chät\r\n/load chät\r\n".encode()
    out, err = run("chat", model, *FEW, given=typed, PYTHONIOENCODING="cp1252")
    assert out == f"{expected(model, HI).content}\n"
    assert "Loaded chät" in err
    out, err = run("cache", "list", PYTHONIOENCODING="cp1252")
    assert str(model) in out
    assert str(folder / "the cache") in err


@on_windows
def test_a_console_shows_letters_that_its_code_page_lacks(model):
    script = """if True:
        import ctypes, msvcrt, os, sys
        from kvdecode.cli import main
        sys.stdout = open("CONOUT$", "w")
        try:
            main()
        finally:
            shown, count = ctypes.create_unicode_buffer(400), ctypes.c_ulong()
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(os.open("CONOUT$", os.O_RDWR)))
            read = ctypes.windll.kernel32.ReadConsoleOutputCharacterW
            read(handle, shown, 399, 0, ctypes.byref(count))
            print(shown.value, file=sys.stderr)
    """
    command = [sys.executable, "-c", script, "generate", model, "a", "--regex", "éЖλ"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **OWN_CONSOLE)
    assert done.stderr.split()[-1] == "éЖλ", done.stderr


def test_ctrl_c_ends_a_job_and_the_same_command_finishes_it(model, folder):
    script = """if True:
        import os, signal, sys, threading, time
        from kvdecode.cli import main

        def press():
            while not os.path.exists("out") or not os.path.getsize("out"):
                time.sleep(0.001)
            if sys.platform == "win32":
                os.kill(0, signal.CTRL_C_EVENT)  # to all on this console, which is its own
            else:
                os.kill(os.getpid(), signal.SIGINT)

        if sys.platform == "win32":  # A job that was started in the background ignores it.
            __import__("ctypes").windll.kernel32.SetConsoleCtrlHandler(None, False)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=press, daemon=True).start()
        main()
    """
    (folder / "in.txt").write_text("".join(f"the cat {n}\n" for n in range(120)))
    job = ["batch", model, "in.txt", "out", "--max-tokens", "60", "--seed", "1", "--max-batch", "2"]
    job += ["--ignore-eos"]
    done = subprocess.run([sys.executable, "-c", script, *job], capture_output=True, **OWN_CONSOLE)
    assert (done.returncode, b"Traceback" in done.stderr) == (130, False), done.stderr
    assert 0 < (folder / "out").read_bytes().count(b"\n") < 120
    run(*job)
    run(*job[:3], "at once", *job[4:])
    assert (folder / "out").read_bytes() == (folder / "at once").read_bytes()


def test_a_job_locks_out_another_but_no_reader_and_resumes_after_a_kill(model, folder):
    rows = "".join(json.dumps({"prompt": f"the café {n}"}) + "\r\n" for n in range(300)).encode()
    out, options = folder / "résultats.jsonl", [*FEW, "--max-batch", "2"]
    with started(*COMMAND, "batch", model, "-", out, *options, **PIPES) as first:
        first.stdin.write(rows[: len(rows) // 2])
        first.stdin.flush()
        kept = until(lambda: out.exists() and out.read_bytes().rpartition(b"\n")[0])
        _, err = run("batch", model, "-", out, *options, given=rows, status=1)
        assert f"Another run is writing {out}" in err
    run("batch", model, "-", out, *options, given=rows)
    assert out.read_bytes().startswith(kept)
    texts = [json.loads(line)["text"] for line in out.read_bytes().splitlines()]
    with LLM(model) as llm:
        prompts = [json.loads(row)["prompt"] for row in rows.splitlines()]
        assert texts == [c.text for c in llm.generate_batch(prompts, max_tokens=8, temperature=0)]


def test_a_reader_that_has_had_enough_ends_it_quietly(model):
    with started(*COMMAND, "generate", model, "a", *FEW, **PIPES) as child:
        child.stdout.close()
        assert b"Error" not in child.stderr.read()
        assert child.wait() == 1


def test_a_server_answers_keeps_its_port_and_drains(model, folder):
    script = """if True:
        import os, signal, sys, threading, time
        from kvdecode.cli import main

        def stop():
            while not os.path.exists("stop"):
                time.sleep(0.01)
            signal.raise_signal(signal.SIGBREAK if sys.platform == "win32" else signal.SIGTERM)

        threading.Thread(target=stop, daemon=True).start()
        main()
    """
    log, serve = folder / "log", ["serve", model, "--port"]
    with (
        log.open("wb") as file,
        started(sys.executable, "-c", script, *serve, 0, stderr=file) as child,
    ):

        def announced():
            assert child.poll() is None, log.read_bytes()
            return re.search(rb"Serving on http://127\.0\.0\.1:(\d+)", log.read_bytes())

        port = int(until(announced)[1])
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            ask = {"model": str(model), "messages": HI, "max_tokens": 8, "temperature": 0}
            text = client.chat.completions.create(**ask).choices[0].message.content
            chunks = client.chat.completions.create(**ask, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert text == expected(model, HI).content
        assert f"Cannot listen on 127.0.0.1, port {port}" in run(*serve, port, status=1)[1]
        (folder / "stop").touch()
        assert child.wait(300) == 0
    assert b"Draining" in log.read_bytes()


@on_windows
def test_a_client_that_leaves_before_it_is_accepted_does_not_close_the_port(monkeypatch):
    accept, faults = asyncio.IocpProactor.accept, [OSError(0, "It has gone", None, 64)]

    def fail_once(proactor, listener):
        if not faults:
            return accept(proactor, listener)
        (failed := asyncio.Future()).set_exception(faults.pop())
        return failed

    async def visit():
        async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            assert await reader.read() == b""
            writer.close()

    monkeypatch.setattr(asyncio.IocpProactor, "accept", fail_once)
    with asyncio.Runner(loop_factory=platforms.server_loop) as runner:
        runner.run(asyncio.wait_for(visit(), 60))
    assert not faults


def test_a_constraint_compiles_on_its_deep_stack(model):
    assert re.fullmatch(
        "(cat|dog){3}", expected(model, "a", regex="(cat|dog){3}", max_tokens=30).text
    )


def test_doctor_knows_this_machine(folder):
    report = json.loads(run("doctor", "--json")[0])
    cpu = report["cpu"]
    assert (report["problems"], report["devices"][0]["usable"]) == ([], True)
    assert cpu["name"]
    assert 1 <= cpu["threads"] <= platforms.physical_cores() <= os.cpu_count()
    assert cpu["memory_bytes"] <= platforms.physical_memory() == psutil.virtual_memory().total


def test_a_library_that_cannot_be_loaded_is_named_in_full(folder):
    (folder / "ort.dll").write_text("damaged")
    script = "import sys; from kvdecode import _core; _core.load_ort(sys.argv[1])"
    command, environment = [sys.executable, "-c", script, folder / "ort.dll"], {"PYTHONUTF8": "1"}
    err = subprocess.run(command, capture_output=True, env=os.environ | environment).stderr
    assert f'DeviceError: Could not load "{folder / "ort.dll"}"' in err.decode()


def test_the_cache_is_where_this_system_keeps_such_things(folder, monkeypatch):
    for name in ("KVDECODE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    _, err = run("cache", "list", HOME=str(folder), LOCALAPPDATA=str(folder / "Local"))
    home = {"win32": "Local", "darwin": "Library/Caches"}.get(sys.platform, ".cache")
    assert err.strip().endswith(str(folder / home / "kvdecode"))


def test_a_model_is_downloaded_where_no_links_may_be_made(model, folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits = {FIRST: {path.name: path.read_bytes() for path in model.iterdir()}}
        hub.main, hub.requests, hub.faults, hub.gate, hub.down = FIRST, [], [], None, False
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(folder / "hub"), "HF_HUB_CACHE": str(folder / "hub")}
        settings |= {"HF_HUB_DISABLE_SYMLINKS": "1", "HF_TOKEN": ""}
        online, _ = run("generate", REPO, "the cat", *FEW, **settings)
        hub.shutdown()
    assert not any(path.is_symlink() for path in (folder / "hub").rglob("*"))
    run("cache", "clear")
    offline, _ = run("generate", REPO, "the cat", *FEW, **settings | {"HF_HUB_OFFLINE": "1"})
    assert online == offline == f"{expected(model, 'the cat').text}\n"


def test_a_report_hides_the_home_folder_however_it_is_spelled(monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda _: r"D:\People\Ann Lee")
    paths = [r"D:\People\Ann Lee\a", r"d:\\people\\ann lee\\a", r"C:\Users\ANNLEE~1\a"]
    assert without_private(paths, "org/model") == [r"~\a", r"~\\a", r"~\a"]
