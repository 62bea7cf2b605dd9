"""What every other package needs: errors, safe writes, folders and progress."""
