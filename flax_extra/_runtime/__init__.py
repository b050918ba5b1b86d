"""What a process owns: signals and stopping, agreement between processes, and compilation."""
