"""ufw: nothing comes in but SSH, the peers, and what the user lists."""

import ipaddress
from collections.abc import Iterator
from functools import partial

from hostprep.errors import UnsupportedError
from hostprep.node.probe.network import firewall_rules, listeners
from hostprep.node.probe.shared import nfs_use
from hostprep.node.probe.ssh import login, may_filter_packets, sshd
from hostprep.node.system import nfs
from hostprep.node.writer.kinds.firewall import ANYWHERE, DEFAULTS, OURS, THEIRS, Rule, TheirRule
from hostprep.protocol.changes import IMPAIRED, key
from hostprep.provision.host import Host, Part
from hostprep.provision.resources import EVERYTHING, Item, Note, Resource, keys, package
from hostprep.provision.topics import monitoring
from hostprep.provision.topics.access import published_ports, ufw_effects
from hostprep.provision.topics.network import NAME_THE_NETWORK
from hostprep.provision.topics.shared.place import shared_in

_POLICY = f"{DEFAULTS}:DEFAULT_INPUT_POLICY"
_IPV6 = f"{DEFAULTS}:IPV6"
_ENABLED = "/etc/ufw/ufw.conf:ENABLED"
_RIVALS = ("firewalld.service", "nftables.service", "netfilter-persistent.service")
_WITH_UFW = ("package:ufw",)
RIVAL_READS = ["firewall:ufw", *keys("unit", *_RIVALS)]

# ufw's stock rules let these in: DHCP clients, mDNS and UPnP. An NTP client's socket only gets replies.
_NOT_CUT_OFF = {("udp", 68), ("udp", 546), ("udp", 5353), ("udp", 1900), ("udp", 123)}


def ssh_ports(host: Host) -> list[int]:
    """This login's port too: it may be another server's, such as dropbear's."""
    now = host.snapshot[login]
    try:
        ports = set(host.snapshot[sshd]["ports"])
    except UnsupportedError:
        ports = set()
    return sorted(ports | ({now["server_port"]} if now else set()))


def require_packet_filter(host: Host) -> None:
    if not host.snapshot[may_filter_packets]:
        raise UnsupportedError("this container may not filter packets")


def _is_open(host: Host) -> bool:
    return (host.snapshot.state("variable", _POLICY) or "DROP").strip("\"' ") not in ("DROP", "REJECT")


def _leaves_ssh_to_them(host: Host) -> bool:
    """A firewall of the user's own already lets them in, perhaps from few places. That is never widened."""
    ours = [key("firewall", "ufw"), key("variable", _POLICY)]
    is_theirs = host.snapshot.state("firewall", "ufw") == "active" and not host.owned.keys() & ours
    has_our_rule = any(
        f"firewall_rule:{port}/tcp " in owned for owned in host.owned for port in ssh_ports(host)
    )
    return is_theirs and not (_is_open(host) or has_our_rule or host.config.access.firewall.ssh_from)


def _rules(host: Host) -> dict[Rule, str]:
    settings = host.config.access.firewall
    without_ipv6 = (host.snapshot.state("variable", _IPV6) or "yes").strip("\"' ").lower() != "yes"
    anywhere = ANYWHERE[:1] if without_ipv6 else ANYWHERE
    rules: dict[Rule, str] = {}
    for port in [] if _leaves_ssh_to_them(host) else ssh_ports(host):
        rules |= {Rule(source, str(port), "tcp"): "SSH" for source in settings.ssh_from or anywhere}
    # Its own address too, so that every peer has the same rules.
    for source in host.cluster.sources if host.has_peers else ():
        rules[Rule(source)] = "peers may reach any port, since NCCL picks them at random"
    for port in monitoring.open_ports(host.config):
        scrapers = host.config.monitoring.allow_from
        rules |= {Rule(source, str(port), "tcp"): "listed in monitoring.allow_from" for source in scrapers}
    for opening in settings.allow:
        names = [opening] if " from " in opening else [f"{opening} from {source}" for source in anywhere]
        rules |= dict.fromkeys(map(Rule.parse, names), "listed in access.firewall.allow")
    return rules


def _rival(host: Host) -> str | None:
    running = [unit for unit in _RIVALS if host.snapshot.state("unit", unit) == "active"]
    return running[0] if running and host.snapshot.state("firewall", "ufw") == "inactive" else None


def is_managed(host: Host) -> bool:
    """The probe must have read RIVAL_READS."""
    return PART.enabled(host.config) and not _rival(host)


def _left_alone(host: Host) -> Note | None:
    if unit := _rival(host):
        remedy = "Keep it and set access.firewall to false, or stop it to let hostprep use ufw."
        return Note("overridden", "firewall", f"{unit} manages it", remedy, EVERYTHING)
    if host.has_peers:
        host.cluster.require_network()
        if host.cluster.no_network:
            reason = f"{host.cluster.no_network}, so it could cut their training traffic"
            return Note("held", "firewall", reason, NAME_THE_NETWORK, EVERYTHING)
    return None


def _firewall(host: Host) -> Iterator[Item]:
    require_packet_filter(host)
    if note := _left_alone(host):
        yield note
        if any(published_ports.by_container(host).values()) and published_ports.state(host) != "active":
            yield published_ports.UNFILTERED
        return

    def guarded(kind: str, name: str, state: str, why: str) -> Resource:
        reloads = () if kind in ("firewall", "enablement") else ("firewall",)
        return Resource(kind, name, state, why, "guarded", reloads, comes_with=_WITH_UFW)

    rules, why = _rules(host), "nothing comes in unless a rule allows it"
    yield package("ufw", why)
    for rule, reason in rules.items():
        if host.snapshot.state("firewall_rule", str(rule)) != THEIRS:
            yield guarded("firewall_rule", str(rule), OURS, reason)
    is_open = _is_open(host)
    if is_open or key("variable", _POLICY) in host.owned:
        yield guarded("variable", _POLICY, '"DROP"', why)
    yield from ufw_effects.resources(host)
    yield guarded("variable", _ENABLED, "yes", why)
    if host.has("ufw"):
        yield guarded("enablement", "ufw.service", "enabled", why)
    yield guarded("firewall", "ufw", "active", why)
    yield from published_ports.resources(host)
    yield from _warnings(host, list(rules), is_open or host.snapshot.state("firewall", "ufw") != "active")
    yield from _overruled(host, list(rules))


def _overruled(host: Host, rules: list[Rule]) -> Iterator[Note]:
    remedy = "`sudo ufw status numbered` lists it, and `sudo ufw delete N` removes it."
    only_from = host.config.access.firewall.ssh_from
    for theirs in host.snapshot[firewall_rules]:
        rule = Rule(theirs["source"], theirs["port"], theirs["protocol"])
        told = f"your own ufw rule `{theirs['action']} {rule}`"
        if theirs["action"] in ("deny", "reject") and theirs["comes_first"]:
            for ours in (ours for ours in rules if _covers(rule, ours)):
                yield Note("overridden", f"allowing {ours}", f"{told} comes first", remedy)
        is_ssh = _has_every_port(rule, "tcp") or any(_has_port(rule, "tcp", port) for port in ssh_ports(host))
        is_wider = bool(only_from) and not any(_within(rule.source, network) for network in only_from)
        if theirs["action"] in ("allow", "limit") and is_ssh and is_wider:
            yield Note("overridden", "access.firewall.ssh_from", f"{told} lets others in too", remedy)


def _within(inner: str, outer: str) -> bool:
    """ufw keeps an IPv6 network's host bits, and takes IPv4 masks that are no prefix."""
    try:
        first, second = (ipaddress.ip_network(network, strict=False) for network in (inner, outer))
    except ValueError:
        return False
    return first.prefixlen >= second.prefixlen and first.network_address in second


def _covers(theirs: Rule, ours: Rule) -> bool:
    is_port = ours.port != "any" and _has_port(theirs, ours.protocol, int(ours.port.partition(":")[0]))
    return _within(ours.source, theirs.source) and (_has_every_port(theirs, ours.protocol) or is_port)


def _warnings(host: Host, rules: list[Rule], is_open_now: bool) -> Iterator[Note]:
    listening = host.snapshot[listeners]
    present = [Rule.parse(name) for name in host.matching("firewall_rule", lambda name: name != "*")]
    theirs = host.snapshot[firewall_rules]

    def loses_access(protocol: str, port: int, is_open: bool) -> bool:
        reachable = is_open or _admits(present, theirs, protocol, port)
        return reachable and not _admits(rules, theirs, protocol, port)

    are_containers_open = is_open_now or published_ports.state(host) in ("inactive", IMPAIRED)
    yield from published_ports.cut_off(host, partial(loses_access, is_open=are_containers_open))
    published = [at for ports in published_ports.by_container(host).values() for at in ports]
    spared = _NOT_CUT_OFF | {(at["protocol"], at["port"]) for at in published}
    if (shared := shared_in(host.config)) and shared.server == host.name:
        use = host.snapshot[nfs_use]
        spared |= {("tcp", nfs.PORT)} if use and not use["their_exports"] else set()  # it is for the peers
    for listener in listening:
        where = listener["protocol"], listener["port"]
        is_open = are_containers_open if listener["process"] in ("docker-proxy", "dockerd") else is_open_now
        if where not in spared and loses_access(*where, is_open):
            opening = f"{listener['port']}/{listener['protocol']}"
            reason = f"{listener['process'] or 'a service'} listens there, and the firewall will cut it off"
            yield Note(
                "warning",
                f"port {opening}",
                reason,
                f"To keep it open, list {opening} in access.firewall.allow.",
            )

    now, allowed = host.snapshot[login], host.config.access.firewall.ssh_from
    if (
        now
        and allowed
        and not any(ipaddress.ip_address(now["client"]) in ipaddress.ip_network(n) for n in allowed)
    ):
        reason = f"it leaves out {now['client']}, where this login comes from"
        yield Note(
            "warning", "access.firewall.ssh_from", reason, "If that locks you out, the host takes it back."
        )


def _admits(ours: list[Rule], theirs: list[TheirRule], protocol: str, port: int) -> bool:
    """Whether a rule opens the port to anyone before one of the user's has closed it to everyone."""
    ordered = [(rule, True, 1) for rule in ours]
    for their in theirs:
        rule = Rule(their["source"], their["port"], their["protocol"])
        ordered.append((rule, their["action"] in ("allow", "limit"), 0 if their["comes_first"] else 2))
    closed = set()
    for rule, allows, _ in sorted(ordered, key=lambda entry: entry[2]):
        has_port = _has_port(rule, protocol, port)
        if allows and has_port and rule.family not in closed:
            return True
        if not allows and has_port and rule.source in ANYWHERE:
            closed.add(rule.family)
    return False


def _has_every_port(rule: Rule, protocol: str) -> bool:
    return rule.port == "any" and (rule.protocol == protocol or "any" in (rule.protocol, protocol))


def _has_port(rule: Rule, protocol: str, port: int) -> bool:
    if rule.port == "any" or rule.protocol not in ("any", protocol):
        return False
    spans = [[int(end) for end in span.split(":")] for span in rule.port.split(",")]
    return any(span[0] <= port <= span[-1] for span in spans)


PART = Part(
    "access.firewall",
    lambda config: config.access.enabled and config.access.firewall.enabled,
    lambda _: [
        "package:ufw",
        *RIVAL_READS,
        "firewall_rule:*",
        "enablement:ufw.service",
        *keys("variable", _POLICY, _IPV6, _ENABLED),
        *published_ports.READS,
        *ufw_effects.READS,
    ],
    _firewall,
)
