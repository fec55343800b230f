"""Reaching hosts through Ansible: probe, plan, apply, verify."""
