"""Every write to the directory. The admin and the command both come through here."""
