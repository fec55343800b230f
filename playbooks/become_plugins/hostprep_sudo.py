"""Ansible's sudo, made to know sudo-rs, which Ubuntu has from 26.04 and ansible-core from 2.21."""

from ansible.plugins.become import sudo

DOCUMENTATION = sudo.DOCUMENTATION


class BecomeModule(sudo.BecomeModule):  # type: ignore[misc]
    fail = (*sudo.BecomeModule.fail, "Authentication failed, try again")
    missing = (*sudo.BecomeModule.missing, "interactive authentication is required")

    def check_password_prompt(self, b_output: bytes) -> bool:
        # sudo-rs wraps the prompt that it is given: "[sudo: PROMPT] Password: ".
        return bool(self.prompt) and self.prompt.encode() in b_output
