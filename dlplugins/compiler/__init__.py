"""The loop IR, and the passes that every backend shares. Nothing here knows a device.

A Program goes through `simplify`, `lowering`, `fusion` and `row_blocks`; a backend then schedules
it, and `memory_plan` places its buffers. A rewrite of the graph goes in `simplify`, and a new pass
over `loop_ir` is a module here, which each backend's `Plan` calls.
"""
