"""The lab itself: a controller with its own network, key and SSH settings, and its nodes."""

import os
import re
import shlex
import tempfile
import threading
from pathlib import Path

from . import janitor, network, processes
from .container import Container
from .images import DEFAULT_RELEASE, USER
from .node import generate_key
from .requirements import missing_requirements
from .vm import Hardware, VirtualMachine


class Lab:
    """A context manager. Nothing that it starts outlives it."""

    def __init__(self):
        number = network.CONTROLLER_NUMBER
        self.controller_addresses = {name: network.address(name, number) for name in network.NETWORKS}
        self.controller_address = self.controller_addresses["cluster"]
        self.nodes = {}
        self._lock = threading.Lock()

    def __enter__(self):
        if reasons := missing_requirements():
            raise RuntimeError("; ".join(reasons))
        # Short, as the path of a socket has to be, and on a disk, unlike many a /tmp.
        self.folder = Path(tempfile.mkdtemp(prefix="hplab-", dir="/var/tmp")).resolve()
        self.name = self.folder.name
        self.key = self.folder / "key"
        self.known_hosts = self.folder / "known_hosts"
        self.ssh_config = self.folder / "ssh_config"
        self._janitor = janitor.start_for(self.folder)
        try:
            network.create_controller(self.name)
            generate_key(self.key)
            self._write_ssh_files()
        except BaseException:
            self._sweep()
            raise
        return self

    def __exit__(self, *exception):
        try:
            for node in self.nodes.values():
                node.power_off()
        finally:
            self.nodes = {}
            self._sweep()

    def container(
        self,
        name,
        release=DEFAULT_RELEASE,
        preinstalled=False,
        training=False,
        pci=None,
        binds=None,
        networks=("cluster",),
        routing=False,
        shares=None,
    ):
        """Boot a container.

        `pci` maps slots to their sysfs attributes, and `binds` maps paths here to read-only paths there.
        `shares` are like those, but writable.
        With `routing` the node may set its own network's sysctls, as Docker's bridge needs.
        """
        if not networks or not set(networks) <= set(network.NETWORKS):
            raise ValueError(f"networks must be among {', '.join(network.NETWORKS)}, not {networks!r}")
        node = self._register(Container, name, networks)
        node.shares = shares or {}
        return self._boot(node, release, preinstalled, training, pci, binds or {}, routing)

    def vm(self, name, release=DEFAULT_RELEASE, networks=(), **hardware):
        """Boot a virtual machine. The keywords are the fields of `Hardware`."""
        return self._boot(self._register(VirtualMachine, name, networks, Hardware(**hardware)), release)

    def inventory(self, path, nodes, **all_vars):
        """Write an INI inventory of the nodes. The keywords add to [all:vars], or override it."""
        options = [word for option in self._ssh_options() for word in ("-o", option)]
        variables = {
            "ansible_user": USER,
            "ansible_ssh_private_key_file": self.key,
            "ansible_ssh_common_args": shlex.join(["-F", os.devnull, *options]),
        } | all_vars
        lines = [f"{node.name} ansible_host={node.address} ansible_port={node.port}" for node in nodes]
        lines += ["", "[all:vars]", *(f"{name}={value}" for name, value in variables.items())]
        path = Path(path)
        path.write_text("\n".join(lines) + "\n")
        return path

    def run(self, argv, *, cwd=None, env=None, timeout=600, input=None, check=False):
        """Run a command on the controller, with `env` laid over this process's environment."""
        argv, env = [*network.inside(self.name), *argv], self._environment(env)
        return processes.run(argv, cwd=cwd, env=env, timeout=timeout, input=input, check=check)

    def popen(self, argv, *, env=None, **options):
        """Start a command on the controller. Its output goes to text pipes unless Popen's options differ."""
        return processes.start([*network.inside(self.name), *argv], env=self._environment(env), **options)

    def forget(self, node):
        with self._lock:
            del self.nodes[node.name]
        self._write_ssh_files()

    def _register(self, kind, name, *arguments):
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,62}", name):
            raise ValueError(f"{name!r} is not a host name")
        with self._lock:
            if name in self.nodes:
                raise ValueError(f"this lab already has a node named {name}")
            number = min(set(network.NODE_NUMBERS) - {node.number for node in self.nodes.values()})
            node = self.nodes[name] = kind(self, name, number, *arguments)
        node.folder.mkdir(parents=True)
        return node

    def _boot(self, node, *arguments):
        try:
            node._create(*arguments)
            self._write_ssh_files()
            node.power_on()
        except BaseException:
            node.remove()
            raise
        return node

    def _environment(self, env):
        private = {
            "ANSIBLE_HOME": self.folder / "ansible",
            "ANSIBLE_SSH_CONTROL_PATH_DIR": self.folder / "cp",
        }
        return {name: str(value) for name, value in {**os.environ, **private, **(env or {})}.items()}

    def _ssh_options(self):
        return [f"UserKnownHostsFile={self.known_hosts}", "StrictHostKeyChecking=yes", "IdentitiesOnly=yes"]

    def _write_ssh_files(self):
        with self._lock:
            config, known_hosts = [], []
            for node in self.nodes.values():
                if node.host_key:
                    host = node.address if node.port == 22 else f"[{node.address}]:{node.port}"
                    known_hosts.append(f"{host} {node.host_key.strip()}")
                    config += [
                        f"Host {node.name}",
                        f"  HostName {node.address}",
                        f"  Port {node.port}",
                        f"  ConnectTimeout {node.connect_timeout}",
                    ]
            shared = [f"User {USER}", f"IdentityFile {self.key}", "BatchMode yes", *self._ssh_options()]
            config += ["Host *", *(f"  {option}" for option in shared)]
            for path, lines in ((self.ssh_config, config), (self.known_hosts, known_hosts)):
                # Renamed into place, because an ssh to another node may be reading it.
                path.with_suffix(".new").write_text("".join(f"{line}\n" for line in lines))
                path.with_suffix(".new").replace(path)

    def _sweep(self):
        _, errors = self._janitor.communicate("\n")
        if self._janitor.returncode:
            raise RuntimeError(f"lab {self.name} was not torn down completely:\n{errors}")
