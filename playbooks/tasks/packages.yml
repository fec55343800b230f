---
- name: Finish an interrupted dpkg run
  vars: {shown_for: dpkg}
  ansible.builtin.command:
    argv: [dpkg, --configure, --pending, --force-confdef, --force-confold]
  environment: "{{ apt_environment }}"
  changed_when: true
  # A package that was only half unpacked needs apt, which comes next.
  failed_when: false
  when: "'dpkg' in host_kinds"

- name: Repair half-installed packages  # noqa: command-instead-of-module (it cannot reinstall)
  ansible.builtin.command:
    argv: "{{ apt_get + ['install', '--reinstall', '--fix-broken', '--no-remove'] + item.before }}"
  environment: "{{ apt_environment }}"
  changed_when: true
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'dpkg') | selectattr('before') }}"

- name: Answer the packages' questions
  ansible.builtin.debconf:
    name: "{{ item.name }}"
    question: "{{ item.details.question }}"
    value: "{{ item.details.answer }}"
    vtype: boolean
  loop: "{{ host_plan.changes | selectattr('details.question', 'defined') }}"
  loop_control:
    label: "{{ item.name }}"
  # debconf is locked while another apt runs; the next task waits for that one, or reports it.
  failed_when: false

- name: Fetch apt's lists
  vars: {shown_for: main package}
  hostprep_node: {request: "{{ host_file }}", step: refresh}
  register: apt_step
  until: not lost_apt_lock
  retries: 10
  delay: 1
  when: host_packages | length > 0

# Not the apt module, which needs python3-apt in whichever Python an image has made the default.
- name: Install packages  # noqa: command-instead-of-module
  vars: {shown_for: main package}
  ansible.builtin.command:
    argv: "{{ apt_get + ['install', '--no-upgrade', '--'] + host_packages | map(attribute='name') | list }}"
  environment: "{{ apt_environment }}"
  changed_when: true
  register: apt_step
  until: not lost_apt_lock
  retries: "{{ apt_lock_retries }}"
  when: host_packages | length > 0

# Not the modules, which would renumber an account that has been made since the plan. Status 9 says so.
- name: Create the training user with the other nodes' ids
  ansible.builtin.command:
    argv: "{{ item }}"
  register: account_step
  changed_when: account_step.rc == 0
  failed_when: account_step.rc not in [0, 9]
  loop: "{{ new_users | selectattr('details') | map(attribute='details.commands') | flatten(levels=1) }}"
  vars:
    new_users: "{{ host_plan.changes | selectattr('kind', 'eq', 'user') }}"

- name: Create the training user
  ansible.builtin.user:
    name: "{{ item.name }}"
    comment: hostprep training
    shell: /bin/bash
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'user') }}"
  loop_control:
    label: "{{ item.name }}"
