---
- name: Build the jobs' environments
  ansible.builtin.include_tasks: environment.yml
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'environment') }}"
  loop_control:
    loop_var: venv
    label: "{{ venv.name }}"

- name: Copy the jobs' code
  ansible.builtin.copy:
    src: "{{ plan_folder }}/files/{{ item.after }}"
    dest: "{{ item.name }}"
    owner: "{{ item.details.owner }}"
    mode: "{{ item.details.mode }}"
    decrypt: false
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'upload') }}"
  loop_control:
    label: "{{ item.name }}"

- name: Require the jobs' secrets in the environment
  ansible.builtin.assert:
    that: lookup('ansible.builtin.env', item) | length > 0
    fail_msg: "the secret {{ item }} is not set in your environment"
    quiet: true
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'secrets') | map(attribute='after') | flatten }}"

- name: Hand over the jobs' secrets
  ansible.builtin.copy:
    content: "{{ dict(item.after | zip(query('ansible.builtin.env', *item.after))) | to_json }}"
    dest: "{{ item.name }}"
    owner: "{{ item.details.owner }}"
    mode: "{{ item.details.mode }}"
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'secrets') }}"
  no_log: true
  diff: false
