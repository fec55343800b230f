---
- name: Ask each host one question
  hosts: all
  gather_facts: false
  strategy: ansible.builtin.host_pinned
  any_errors_fatal: false
  become: true
  become_user: root
  become_method: "{{ become_with }}"  # noqa: schema[playbook]
  vars_files: vars/plan.yml
  tasks:
    - name: Ask the host
      hostprep_node:
        request: "{{ host_file }}"
        reply: "{{ host_file }}.reply"
