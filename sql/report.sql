-- Test the HTML report.  The jobs' records are written by this file, so that their times are fixed.
CREATE EXTENSION pg_tandem;
\pset format unaligned
\pset tuples_only on

CREATE FUNCTION pg_temp.at(seconds float8) RETURNS timestamptz LANGUAGE sql
AS $$ SELECT timestamptz '2030-01-02 03:04:05+00' + make_interval(secs => seconds) $$;

CREATE PROCEDURE pg_temp.job(id bigint, state text, seconds float8) LANGUAGE sql AS $$
	INSERT INTO tandem.job (job_id, owner, kind, source, target, options,
		state, started_at, finished_at)
	VALUES (id, current_user::regrole, 'copy', 'local', 'new', '{}', state,
		pg_temp.at(0), pg_temp.at(seconds))
$$;

CREATE FUNCTION pg_temp.task(id bigint, number int, worker int,
	phase text, table_no int, state text,
							 start float8, stop float8, rows bigint DEFAULT 0,
							 bytes bigint DEFAULT 0)
RETURNS void LANGUAGE sql AS $$
	INSERT INTO tandem.job_task (job_id, task_no, stage, step, chained, phase, table_no, flag, work,
								 expected_bytes, state, worker, rows, bytes,
								 started_at, finished_at)
	VALUES (id, number, 0, 0, false, phase, table_no, false, 1, 1, state, worker, rows, bytes,
			pg_temp.at(start), pg_temp.at(stop))
$$;

-- The lines of a page's body that match, and its words outside the charts.
CREATE FUNCTION pg_temp.lines(id bigint, pattern text) RETURNS SETOF text LANGUAGE sql AS $$
	SELECT line FROM string_to_table(split_part(tandem.report(id), '<body>', 2), E'\n') line
		WHERE line ~ pattern
$$;
CREATE FUNCTION pg_temp.words(id bigint) RETURNS SETOF text LANGUAGE sql AS $$
	SELECT words FROM pg_temp.lines(id, '^(?!<rect|<line|<text)') line,
		btrim(regexp_replace(line, '( ?<[^>]*>)+ ?', ' ', 'g')) words
	WHERE words <> ''
$$;

-- A job that is done.
CALL pg_temp.job(1, 'done', 10);
INSERT INTO tandem.job_table VALUES (1, 1, 'public.small'), (1, 2, 'public.orders');
SELECT pg_temp.task(1, 1, 0, 'schema', NULL, 'done', 0, 1),
	pg_temp.task(1, 2, 1, 'rows', 2, 'done', 1, 7, 1000000, 60 << 20),
	pg_temp.task(1, 3, 2, 'rows', 2, 'done', 1, 4, 234567, 60 << 20),
	pg_temp.task(1, 4, 2, 'rows', 1, 'done', 4, 4, 0, 0),
	pg_temp.task(1, 5, 2, 'indexes', 2, 'done', 7, 10);
INSERT INTO tandem.job_message (job_id, level, message, hint)
VALUES (1, 'notice', 'a notice', NULL), (1, 'warning', 'a later warning', 'Its hint.');
SELECT pg_temp.words(1);
SELECT pg_temp.lines(1, '^<text|^<rect x');

-- 30 MB/s for three seconds, then 10 MB/s for three.
SELECT substring(line FROM '<title>(.*) at'), count(*)
	FROM pg_temp.lines(1, 'class="rate"') line GROUP BY 1 ORDER BY 1;

-- The page needs nothing else, and the session's settings do not change it.
SELECT tandem.report(1) AS page \gset
SELECT :'page' !~* '<script|<link|<img|src=|href=|url\(|@import';
SET DateStyle = 'German';
SET IntervalStyle = 'iso_8601';
SET TimeZone = 'Asia/Kathmandu';
SET extra_float_digits = -15;
SELECT tandem.report(1) = :'page';
RESET DateStyle;
RESET IntervalStyle;
RESET TimeZone;
RESET extra_float_digits;

-- Empty.
CALL pg_temp.job(2, 'done', 0);
SELECT pg_temp.words(2);

-- Cancelled in its second task, and interrupted in its second.
CALL pg_temp.job(3, 'cancelled', 4);
CALL pg_temp.job(4, 'running', NULL);
SELECT pg_temp.task(3, 1, 1, 'rows', NULL, 'done', 0, 1),
	pg_temp.task(3, 2, 1, 'rows', NULL, 'pending', 1, NULL),
	pg_temp.task(3, 3, NULL, 'rows', NULL, 'pending', NULL, NULL),
	pg_temp.task(4, 1, 1, 'rows', NULL, 'done', 0, 2, 500),
		pg_temp.task(4, 2, 2, 'rows', NULL, 'running', 1, NULL);
SELECT pg_temp.lines(id, '^<h|Started|Progress|^<rect x') FROM generate_series(3, 4) id;

-- The day between two runs takes no room.
CALL pg_temp.job(5, 'done', 86404);
UPDATE tandem.job SET paused = '86400 s' WHERE job_id = 5;
SELECT pg_temp.task(5, 1, 1, 'rows', NULL, 'done', 0, 1),
	pg_temp.task(5, 2, 1, 'rows', NULL, 'done', 86402, 86404);
SELECT pg_temp.lines(5, 'Started|^<rect x');

-- Failed, with markup, control characters and more than ASCII in every value.
SELECT U&'<x y="''&\00E9\+01F418\0007\0085>' AS odd \gset
CALL pg_temp.job(6, 'failed', 2);
UPDATE tandem.job SET kind = :'odd', source = :'odd', target = :'odd', phase = :'odd',
	error = :'odd', error_code = '22P02', error_detail = :'odd', error_hint = :'odd'
		WHERE job_id = 6;
INSERT INTO tandem.job_table (job_id, table_no, table_name, error) VALUES (6, 1, :'odd', :'odd');
INSERT INTO tandem.job_message (job_id, level, message, hint) VALUES (6, 'warning', :'odd', :'odd');
SELECT pg_temp.task(6, 1, 1, :'odd', 1, 'failed', 0, 1);
SELECT replace(line, '&#60;x y=&#34;&#39;&#38;&#233;&#128024;&#9223;&#65533;&#62;', 'ODD')
	FROM pg_temp.lines(6, 'x y=') line;
SELECT page !~ '<x', page ~ '^[\n -~]*$' FROM tandem.report(6) page;

-- 100,000 tasks of tables that failed, on 4 workers and on 1024, with very long messages.
CALL pg_temp.job(7, 'failed', 25000);
INSERT INTO tandem.job_table (job_id, table_no, table_name, error)
SELECT 7, n, 'public.t' || n, 'no luck' FROM generate_series(1, 100000) n;
INSERT INTO tandem.job_task (job_id, task_no, stage, step, chained, phase, table_no, flag, work,
							 expected_bytes, state, worker, rows, bytes, started_at, finished_at)
SELECT 7, n + 1, 0, 0, false, 'phase ' || n % 3, n + 1, false, 1, 1, 'done', 1 + n % 4, 1, 100,
	pg_temp.at(n / 4), pg_temp.at(n / 4 + 1)
FROM generate_series(0, 99999) n;
INSERT INTO tandem.job_message (job_id, level, message)
SELECT 7, 'notice', repeat('x', 20000) FROM generate_series(1, 200);
CREATE TEMP VIEW crowded AS
SELECT length(page) < 1500000 AS bounded,
	(SELECT count(DISTINCT y[1]) FROM regexp_matches(page, '<rect x="[0-9.]+%" y="([0-9]+)', 'g') y)
		AS lanes,
	(SELECT sum(n[1]::int) FROM regexp_matches(page, '<title>([0-9]+) tasks', 'g') n) AS tasks,
	ARRAY(SELECT regexp_matches(page, '>([0-9]+ of [0-9,]+) are shown', 'g')) AS shown
FROM tandem.report(7) page;
TABLE crowded;
UPDATE tandem.job_task SET worker = 1 + task_no % 1024 WHERE job_id = 7;
TABLE crowded;

-- Only a job's owner gets its report.
SELECT tandem.report(NULL);
SELECT tandem.report(99);
CREATE ROLE regress_reader;
GRANT USAGE ON SCHEMA tandem TO regress_reader;
GRANT EXECUTE ON FUNCTION tandem.report TO regress_reader;
UPDATE tandem.job SET owner = 'regress_reader' WHERE job_id = 2;
SET ROLE regress_reader;
SELECT tandem.report(1);
SELECT tandem.report(2) LIKE '<!DOCTYPE html>%</html>';
RESET ROLE;

-- Other server encodings.  WIN1252 has nothing at 0x81, and SQL_ASCII holds any bytes.
DROP VIEW crowded;
DROP EXTENSION pg_tandem;
DROP ROLE regress_reader;
CREATE DATABASE regress_win1252 TEMPLATE template0 ENCODING 'WIN1252' LOCALE 'C';
CREATE DATABASE regress_ascii TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C';
\set home :DBNAME
\set job 'INSERT INTO tandem.job (owner, kind, options, source, target)'
\set job :job ' VALUES (user::regrole, ''copy'', ''{}'''
\c regress_win1252
CREATE EXTENSION pg_tandem;
:job, E'\x80\xe9', E'a\x81z');
SELECT substring(tandem.report(1) FROM 'From [^\n]*');
\c regress_ascii
CREATE EXTENSION pg_tandem;
:job, E'\xc3\xa9', E'a\xffz\xe2\x82');
SELECT substring(tandem.report(1) FROM 'From [^\n]*');
\c :home
DROP DATABASE regress_win1252;
DROP DATABASE regress_ascii;
