---
- name: Build the jobs' environments
  ansible.builtin.include_tasks: environment.yml
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'environment') }}"
  loop_control:
    loop_var: venv
    label: "{{ venv.name }}"

- name: Copy the jobs' code
  vars: {shown_for: upload}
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
  loop: >-
    {{ host_plan.changes | selectattr('kind', 'eq', 'secrets') | rejectattr('details.holder', 'defined')
       | map(attribute='after') | flatten }}

- name: Hand over the jobs' secrets
  ansible.builtin.copy:
    content: "{{ dict(item.after | zip(query('ansible.builtin.env', *item.after))) | to_json }}"
    dest: "{{ item.name }}"
    owner: "{{ item.details.owner }}"
    mode: "{{ item.details.mode }}"
  loop: >-
    {{ host_plan.changes | selectattr('kind', 'eq', 'secrets') | rejectattr('details.holder', 'defined') }}
  no_log: true
  diff: false

- name: Read the secrets that another of a job's hosts has
  ansible.builtin.slurp:
    src: "{{ item.name }}"
  delegate_to: "{{ item.details.holder }}"
  loop: >-
    {{ host_plan.changes | selectattr('kind', 'eq', 'secrets') | selectattr('details.holder', 'defined') }}
  register: held_secrets
  no_log: true

- name: Hand over those secrets
  ansible.builtin.copy:
    content: "{{ item.content | b64decode | from_json | to_json }}"
    dest: "{{ item.item.name }}"
    owner: "{{ item.item.details.owner }}"
    mode: "{{ item.item.details.mode }}"
  loop: "{{ held_secrets.results }}"
  no_log: true
  diff: false

- name: Read the key of a job's nodes that are already started
  ansible.builtin.slurp:
    src: "{{ item.name }}"
  delegate_to: "{{ item.details.holder }}"
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'peer_key') | selectattr('details.holder') }}"
  register: held_keys
  no_log: true

- name: Hand over the key for a job's supervisors
  ansible.builtin.copy:
    content: >-
      {{ (held_keys.results | selectattr('item.name', 'eq', item.name) | first).content | b64decode
         if item.details.holder else lookup('hostprep_peer_key', host_plan.run, item.part) }}
    dest: "{{ item.name }}"
    owner: "{{ item.details.owner }}"
    mode: "{{ item.details.mode }}"
  loop: "{{ host_plan.changes | selectattr('kind', 'eq', 'peer_key') }}"
  no_log: true
  diff: false
