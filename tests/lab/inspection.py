"""Lets testinfra look at a node through `node.run`."""

from testinfra.backend.base import BaseBackend
from testinfra.host import Host


class NodeBackend(BaseBackend):
    NAME = "lab"

    def __init__(self, node):
        super().__init__(node.name)
        self.node = node

    def run(self, command, *args, **kwargs):
        command = self.get_command(command, *args)
        done = self.node.run(command, check=False)
        return self.result(done.returncode, self.encode(command), done.stdout.encode(), done.stderr.encode())


def host_for(node):
    backend = NodeBackend(node)
    host = Host(backend)
    backend.set_host(host)
    return host
