"""What every other package needs: errors, safe writes, folders, child processes and progress."""
