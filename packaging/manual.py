"""Prints the manual page of the binary that is named, made from its --help."""

import re
import subprocess
import sys

ENDING = r""".SH ENVIRONMENT
.TP
.B REPRISE_URL
The server that commands talk to.
.TP
.B REPRISE_API_KEY
The key that commands send, and a server's administrator key.
.TP
.B REPRISE_DATA
The data directory, unless \-\-data is given.
.TP
.B SSL_CERT_FILE
The authorities that commands trust for an https server, in place of the system's.
.SH SIGNALS
SIGTERM drains and stops a server, SIGINT stops it without draining,
and SIGHUP makes it read its configuration and certificate again.
.SH FILES
.TP
.I ~/.local/share/reprise
The default data directory.
.TP
.IR /etc/reprise/config.json ", " /var/lib/reprise
The configuration and the data directory of reprise.service.
.SH SEE ALSO
The full manual is in share/doc/reprise, under the installation's prefix."""


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def verbatim(text: str) -> str:
    escaped = text.translate(str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga"}))
    return "\n".join([".nf", *(rf"\&{line}" for line in escaped.splitlines()), ".fi"])


def main(binary: str) -> None:
    usage = output(binary, "--help")
    print(f'.TH REPRISE 1 "" "{output(binary, "--version").strip()}"')
    print(".SH NAME\nreprise \\- run code-writing agents in a sandbox, and keep every step")
    print(f".SH SYNOPSIS\n{verbatim(usage)}\n.SH COMMANDS")
    for command in re.findall(r"^  (\S+) ", usage, re.MULTILINE):
        print(f".SS {command}\n{verbatim(output(binary, command, '--help'))}")
    print(ENDING)


if __name__ == "__main__":
    main(sys.argv[1])
