---
- name: Read the inventory
  hosts: localhost
  gather_facts: false
  become: false
  tasks:
    - name: Resolve the hosts and their hostprep variables
      hostprep_inventory: {tell: hosts}

# With the keywords of ask.yml. No host is contacted.
- name: Read how each host is reached
  hosts: "{{ lookup('ansible.builtin.env', 'HOSTPREP_HOSTS', default='all') }}"
  gather_facts: false
  strategy: ansible.builtin.host_pinned
  any_errors_fatal: false
  become: true
  become_user: root
  become_method: "{{ become_with }}"  # noqa: schema[playbook]
  vars_files: vars/plan.yml
  tasks:
    - name: Resolve the command that reaches the host
      hostprep_inventory: {tell: route}
