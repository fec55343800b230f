---
- name: Read the inventory
  hosts: localhost
  gather_facts: false
  become: false
  tasks:
    - name: Resolve the hosts and their hostprep variables
      hostprep_inventory:
        folder: "{{ lookup('ansible.builtin.env', 'HOSTPREP_PLAN') }}"
