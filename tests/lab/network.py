"""Wires nodes to bridges in the controller's network namespace, which has no way out."""

from pathlib import Path

from .processes import kill, run, wait_until

# The first three bytes of each /24. "public" is a range reserved for documentation.
NETWORKS = {"cluster": "10.77.1", "storage": "10.77.2", "public": "203.0.113"}
CONTROLLER_NUMBER = 1
NODE_NUMBERS = range(11, 255)
NAMESPACES = Path("/run/netns")


def address(network, number):
    return f"{NETWORKS[network]}.{number}"


def inside(namespace):
    """The words to put before a command. Unlike `ip netns exec`, this leaves /sys and its cgroups alone."""
    return ["nsenter", f"--net={NAMESPACES / namespace}"]


def create_controller(namespace):
    run(["ip", "netns", "add", namespace])
    commands = ["link set lo up"]
    for network in NETWORKS:
        commands += [
            f"link add {network} address {mac(network, CONTROLLER_NUMBER)} type bridge",
            f"address add {address(network, CONTROLLER_NUMBER)}/24 dev {network}",
            f"link set {network} up",
        ]
    _ip(namespace, commands)


def plug(controller, namespace, number, networks):
    """Make a node's namespace, with eth0 on its first network, eth1 on the next, and so on."""
    run(["ip", "netns", "add", namespace])
    outer, inner = [], ["link set lo up"]
    for index, network in enumerate(networks):
        peer = f"name eth{index} address {mac(network, number)} netns {namespace}"
        outer += [
            f"link add {network}{number} type veth peer {peer}",
            f"link set {network}{number} master {network} up",
        ]
        inner += [f"address add {address(network, number)}/24 dev eth{index}", f"link set eth{index} up"]
    _ip(controller, outer)
    _ip(namespace, [*inner, f"route add default via {address(networks[0], CONTROLLER_NUMBER)}"])


def add_taps(controller, number, networks):
    """A virtual machine's ends of the bridges. They last until the lab ends."""
    commands = []
    for network in networks:
        commands += [
            f"tuntap add {network}{number} mode tap",
            f"link set {network}{number} master {network} up",
        ]
    _ip(controller, commands)


def unplug(controller, namespace, number, networks):
    # The kernel frees a namespace's links late, and the next boot needs their names at once.
    _ip(controller, [f"link delete {network}{number}" for network in networks], check=False)
    destroy(namespace)


def set_links(controller, number, networks, state):
    commands = [f"link set {network}{number} {state}" for network in networks]
    if state == "up":
        # Otherwise the first connection may still fail on a lookup that was made while the link was down.
        commands += [f"neighbour flush to {address(network, number)}" for network in networks]
    _ip(controller, commands)


def destroy(namespace):
    """Kill what still runs in one of the lab's namespaces, and remove it."""

    def is_empty():
        pids = run(["ip", "netns", "pids", namespace]).stdout.split()
        for pid in pids:
            kill(int(pid))
        return not pids

    if (NAMESPACES / namespace).exists():
        wait_until(is_empty, 30, f"the processes in {namespace} to end")
        run(["ip", "netns", "delete", namespace])


def mac(network, number):
    """The same on every boot, so that no neighbour's ARP cache goes stale."""
    return "02:00:" + ":".join(f"{int(byte):02x}" for byte in address(network, number).split("."))


def _ip(namespace, commands, check=True):
    run([*inside(namespace), "ip", "-force", "-batch", "-"], input="\n".join(commands) + "\n", check=check)
