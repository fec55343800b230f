"""The names that every Python process of a job may need. It runs on any version, and imports nothing."""

# In the state folder.
CONFIG_FILE = "runtime-config.json"
SAVED_FILE = "saved"
SIGTERM_FILE = "sigterm"

STATE_DIR_VARIABLE = "HOSTPREP_STATE_DIR"
DEVICE_VARIABLE = "HOSTPREP_DEVICE"
STANDBY_VARIABLE = "HOSTPREP_STANDBY"
