---
- name: Discard an unfinished environment
  ansible.builtin.file:
    path: "{{ venv.name }}"
    state: absent

- name: Make the environment's folder
  ansible.builtin.file:
    path: "{{ venv.name }}"
    state: directory
    mode: "0755"

- name: List the job's requirements
  ansible.builtin.copy:
    content: "{{ venv.details.requirements }}"
    dest: "{{ venv.name }}/requirements.txt"
    # An index's address may hold a token.
    mode: "0600"

- name: Build the job's environment with pip
  ansible.builtin.pip:
    requirements: "{{ venv.name }}/requirements.txt"
    virtualenv: "{{ venv.name }}"
    virtualenv_command: /usr/bin/python3 -m venv
    extra_args: --no-cache-dir
    umask: "0022"
  environment: "{{ venv.details.variables }}"

- name: Flush the environment to disk
  ansible.builtin.command:
    argv: [sync, --file-system, "{{ venv.name }}"]
  changed_when: false

- name: Mark the environment complete
  ansible.builtin.copy:
    content: ""
    dest: "{{ venv.name }}/{{ venv.details.marker }}"
    mode: "0644"
