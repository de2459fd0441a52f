"""What every other part uses: errors, files, names, settings, limits, devices and loading a user's file."""
