"""A program called `vllm`, for the launcher to start. It notes how it was called, and then acts as STAND_IN says.

`transformers` hands over to a real `transformers serve`. Otherwise it answers 1 to everything, and has a child that
ignores SIGTERM, as a stuck engine process would.
"""

import itertools
import json
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

CRASH = """\
(EngineCore pid=7) WARNING no ImportError: this is only a warning
(EngineCore pid=7) ERROR ValueError: No available memory for the cache blocks.
(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above."""


def install(folder, monkeypatch):
    """Returns a function that lists the calls so far."""
    program = folder / "bin" / "vllm"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{folder}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    monkeypatch.delenv("GPRO_ENGINE", raising=False)
    return lambda: [json.loads(path.read_text()) for path in sorted(folder.glob("call-*.json"))]


def main(folder, _, model, *flags):
    behaviour, options = os.environ.get("STAND_IN"), dict(itertools.pairwise(flags))
    pids = [os.getpid()]
    if behaviour != "transformers":
        pids.append(subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"]).pid)
    variables = {name: value for name, value in os.environ.items() if name.startswith(("CUDA", "VLLM"))}
    call = {"model": model, "options": options, "variables": variables, "pids": pids}
    (draft := Path(folder, "draft")).write_text(json.dumps(call))
    draft.rename(draft.with_name(f"call-{len(list(Path(folder).glob('call-*')))}.json"))
    if behaviour == "transformers":
        settings = json.dumps({"processor_kwargs": json.loads(options["--mm-processor-kwargs"])})
        passed_on = [word for flag in ("--host", "--port", "--dtype") for word in (flag, options[flag])]
        program = Path(sys.executable).with_name("transformers")
        os.execl(program, program, "serve", model, *passed_on, "--chat-template-kwargs", settings)
    if behaviour == "fails to start":
        sys.exit(CRASH)

    from chat_server import ChatServer, Response, completion, failure

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # As vLLM raises its own.
    answered, turn = [], threading.Lock()
    full = threading.Barrier(int(os.environ.get("STAND_IN_WAITS_FOR", 1)), timeout=30)

    def respond(request):
        if request.path == "/health":
            return Response(b"")
        if request.headers.get("authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
            return failure(401)
        if request.body["model"] != options["--served-model-name"]:
            return failure(404)
        if behaviour == "only fails":
            return failure(500)
        full.wait()
        with turn:
            answered.append(request)
            if behaviour == "dies" and len(answered) > 4:
                print("torch.OutOfMemoryError: CUDA out of memory.", flush=True)
                os._exit(1)
        return completion(*["1"] * request.body.get("n", 1))

    if behaviour != "never ready":
        ChatServer(respond, int(options["--port"]))
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
