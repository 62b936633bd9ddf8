"""Counting a stream: the replay of an fp32 run, and the audit of a low-precision one."""
