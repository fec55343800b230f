"""Hardening. What could lock the operator out is in the guarded stage, which a new login must confirm."""

from hostprep.provision.topics.access import fail2ban, firewall, sshd

PARTS = [firewall.PART, fail2ban.PART, sshd.PART]
