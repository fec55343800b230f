"""A Python that has imported torch and transformers already, so that a launch takes one second and not ten.

`warm_python.py serve SOCKET` forks a child for each `warm_python.py SOCKET SCRIPT ARGS...`, one at a time.
With WARM_SIDE_BY_SIDE set, the next caller need not wait, as ranks must not.
The child has the caller's folder, variables and output, and ends with it. Modules named after SOCKET are
imported in place of transformers.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys


def call(address, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"\0{address}")
        request = json.dumps([os.getcwd(), dict(os.environ), arguments]) + "\n"
        socket.send_fds(server, [request.encode()], [1, 2])
        status = int(server.recv(16))
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def run(folder, env, arguments):
    import runpy

    os.chdir(folder)
    os.environ.update(env)
    sys.path[:0], sys.argv = [folder], arguments
    if runtime := env.get("PYTHONPATH", "").partition(":")[0]:
        sys.path.insert(0, runtime)
        startup = runpy.run_path(f"{runtime}/sitecustomize.py")
        for name in startup["_HOOKS"].keys() & sys.modules.keys():
            startup["_hook"](sys.modules[name])
        # Their packages took these before the hooks.
        torch = sys.modules["torch"]
        torch.save = torch.serialization.save
        torch.distributed.checkpoint.save = torch.distributed.checkpoint.state_dict_saver.save
    runpy.run_path(arguments[0], run_name="__main__")


def import_transformers():
    import datasets  # noqa: F401
    import deepspeed  # noqa: F401 (each Trainer imports it)
    import transformers.trainer  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401


def serve(address, modules):
    import gc
    import importlib
    import random

    import torch
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict

    for module in modules:
        importlib.import_module(module)
    if not modules:
        import_transformers()
    torch.set_num_threads(1)
    gc.freeze()  # or each child spends most of its time collecting the libraries' objects as it exits
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address}")
    listener.listen()
    print("ready", flush=True)
    while True:
        caller, _ = listener.accept()
        request, outputs, _, _ = socket.recv_fds(caller, 2**20, 2)
        while not request.endswith(b"\n"):
            request += caller.recv(2**20)
        is_beside = "WARM_SIDE_BY_SIDE" in json.loads(request)[1]
        if is_beside and os.fork():
            for descriptor in (*outputs, caller.detach()):
                os.close(descriptor)
            continue
        if (pid := os.fork()) == 0:
            listener.close()
            os.setpgid(0, 0)  # the supervisor cannot find what it forks, such as ranks
            for number, output in enumerate(outputs, start=1):
                os.dup2(output, number)
            torch.manual_seed(random.getrandbits(63))  # as in a new process
            return run(*json.loads(request))
        for output in outputs:
            os.close(output)
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if select.select([caller], [], [], 0.01)[0]:
                with contextlib.suppress(ProcessLookupError):  # it has no group yet
                    os.killpg(pid, signal.SIGKILL)
        with caller:
            if not select.select([caller], [], [], 0)[0]:
                caller.send(str(os.waitstatus_to_exitcode(ended[1])).encode())
        if is_beside:
            os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2], sys.argv[3:])
    else:
        call(sys.argv[1], sys.argv[2:])
