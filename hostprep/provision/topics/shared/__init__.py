"""The folder that all nodes share over NFS. This file imports nothing, since other topics import `place`."""
