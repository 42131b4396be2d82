"""Turns a Dockerfile into steps. Nothing here reads a file or runs a command.

parsing, words    instructions, and the quotes and variables in them. A client uses these too.
plan              the stages, and which of them a target needs
stage, mounts     one stage's instructions as steps
"""
