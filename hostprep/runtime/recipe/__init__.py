"""Supervised fine-tuning on TRL and PEFT: the script of a job that has none.

targets, cells, files and rows need only the standard library, and the controller uses them too.
"""
