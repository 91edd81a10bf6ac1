from django.contrib.auth.management.commands import changepassword

from changes.management.base import Command as BaseCommand


class Command(BaseCommand, changepassword.Command):
    """Checks for a restore first, or the next start would take the new password for a lost one."""
