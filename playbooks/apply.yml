---
# Carries a plan out and decides nothing. From a saved plan's folder: ansible-playbook -i INVENTORY apply.yml
# hostprep shows a task as progress where the plan has a change of the kind or stage in its `shown_for`.
- name: Prepare the hosts
  hosts: all
  gather_facts: false
  # A host keeps its worker to the end, so its confirmation never queues behind another host's apt.
  strategy: ansible.builtin.host_pinned
  any_errors_fatal: false
  become: true
  become_user: root
  become_method: "{{ become_with }}"  # noqa: schema[playbook]
  vars_files: vars/plan.yml
  vars:
    ansible_pipelining: true
  tasks:
    - name: Pass over a host that the plan leaves alone
      ansible.builtin.meta: end_host
      when: host_file is not file

    - name: Take the lock
      hostprep_node: {request: "{{ host_file }}", step: begin}

    - name: Change the host
      block:
        - name: Install packages and users
          ansible.builtin.import_tasks: tasks/packages.yml

        - name: Write files and settings
          vars: {shown_for: main}
          hostprep_node: {request: "{{ host_file }}", step: main}
          when: "'main' in host_stages"

        - name: Change the firewall and sshd
          vars: {shown_for: guarded}
          hostprep_node: {request: "{{ host_file }}", step: guarded}
          when: "'guarded' in host_stages"

        - name: Confirm access over a new login
          vars: {shown_for: guarded}
          hostprep_node: {request: "{{ host_file }}", step: confirm}
          when: "'guarded' in host_stages"

        # Included, not imported: Ansible starts a worker even for a task that it skips.
        - name: Bring the GPU stack
          ansible.builtin.include_tasks: tasks/stack.yml
          when: >-
            host_plan.apt_runs | length > 0
            or 'reboot' in host_kinds
            or host_stages | intersect(['sources', 'stack']) | length > 0

        - name: Bring the jobs' files
          ansible.builtin.include_tasks: tasks/jobs.yml
          when: host_kinds | intersect(['environment', 'upload', 'secrets', 'peer_key']) | length > 0

        - name: Install the jobs' units
          hostprep_node: {request: "{{ host_file }}", step: job}
          when: "'job' in host_stages"

        - name: Release the lock
          hostprep_node: {request: "{{ host_file }}", step: done}
      rescue:
        - name: Release the lock after a failure
          hostprep_node: {request: "{{ host_file }}", step: failed}

        - name: Leave the host failed
          ansible.builtin.fail:
            msg: "{{ ansible_failed_task.name }} failed"

# A play of its own, so that no node of a job starts before all of them are ready.
- name: Start the jobs
  hosts: all
  gather_facts: false
  strategy: ansible.builtin.host_pinned
  any_errors_fatal: false
  become: true
  become_user: root
  become_method: "{{ become_with }}"  # noqa: schema[playbook]
  vars_files: vars/plan.yml
  tasks:
    - name: Start the jobs
      vars: {shown_for: start}
      hostprep_node: {request: "{{ host_file }}", step: start}
      when: host_file is file and 'start' in host_stages
