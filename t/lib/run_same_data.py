"""Run the same-data script with one psql session for each database.

usage: second_judge.py SCRIPT ARGUMENT...

Left to itself, the script starts psql twice for each table, which takes far longer than the
comparison.  Only the way in which its queries reach the server is replaced here.
"""
import os
import subprocess
import sys

END = b"end of result " + os.urandom(16).hex().encode() + b"\n"
sessions = {}


def query(database, sql):
    if database not in sessions:
        sessions[database] = subprocess.Popen(
            ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-d", database],
            env=dict(os.environ, PGOPTIONS=judge["PINNED"], PGCLIENTENCODING="UTF8"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
    psql = sessions[database]
    psql.stdin.write(sql.encode() + b";\n\\echo " + END)
    psql.stdin.flush()

    lines = []
    for line in psql.stdout:
        if line == END:
            return b"".join(lines)
        lines.append(line)
    sys.exit(f"psql failed while running: {sql}")


del sys.argv[0]
judge = {"__name__": "same_data"}
with open(sys.argv[0], encoding="utf-8") as script:
    exec(script.read(), judge)
judge["query"] = query

status = judge["main"]()
for session in sessions.values():
    session.communicate()
sys.exit(status)
