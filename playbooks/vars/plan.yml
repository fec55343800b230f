---
# A saved plan is a copy of these playbooks with the plan's files beside them.
plan_folder: "{{ lookup('ansible.builtin.env', 'HOSTPREP_PLAN') or playbook_dir }}"
host_file: "{{ plan_folder }}/hosts/{{ inventory_hostname | urlencode | replace('/', '%2F') }}.json"

# Read through a lookup, whose result Ansible never evaluates as a template.
host_plan: "{{ lookup('ansible.builtin.file', host_file) | from_json }}"
host_stages: "{{ host_plan.changes | map(attribute='stage') | unique }}"

become_with: "{{ lookup('ansible.builtin.config', 'DEFAULT_BECOME_METHOD') | regex_replace('^sudo$', 'hostprep_sudo') }}"
