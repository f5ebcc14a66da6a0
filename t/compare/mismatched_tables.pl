# Test tables that differ in their definitions, storage or privileges.  A table that cannot be
# compared must never count as equal.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare
  qw(new_targets compare_call verdict repair run_script digest_of table_counts);
use TandemTest::Jobs    qw(last_job messages_of);
use TandemTest::Streams qw(new_host);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', <<'SQL');
CREATE ROLE reader LOGIN;
CREATE SCHEMA unknown;
CREATE TABLE unknown.fine AS SELECT 1 AS id;
CREATE TABLE unknown.ours ();
CREATE TABLE unknown.wider (id int, more int);
CREATE TABLE unknown.narrower (id int);
CREATE TABLE unknown.viewed (id int);
CREATE TABLE unknown.secret (id int);
CREATE TABLE unknown.secured (id int);
CREATE TABLE unknown.locked (id int);

CREATE SCHEMA alike;
CREATE TABLE alike.stored (id int PRIMARY KEY, body text COMPRESSION pglz,
  amount numeric, flag boolean);
INSERT INTO alike.stored SELECT n, repeat(md5(n::text), n * n), n, true
  FROM generate_series(1, 200, 9) n;
CREATE TABLE alike.keyless AS TABLE alike.stored;
CREATE TABLE alike.divided AS SELECT generate_series(1, 20) AS id;
ALTER TABLE alike.divided ADD PRIMARY KEY (id);

CREATE SCHEMA keys;
CREATE TABLE keys.widened (id int PRIMARY KEY);
CREATE TABLE keys.retyped (id numeric PRIMARY KEY);
CREATE TABLE keys.lost (id int PRIMARY KEY, note text);
INSERT INTO keys.widened VALUES (1);
INSERT INTO keys.retyped VALUES (1);
INSERT INTO keys.lost VALUES (1, 'a');

CREATE TABLE twice (id int PRIMARY KEY DEFERRABLE, note text);
INSERT INTO twice VALUES (1, 'a'), (2, 'b');
SQL
my @targets = new_targets($source, $cluster, <<'SQL');
CREATE SCHEMA unknown;
CREATE TABLE unknown.fine AS SELECT 1 AS id;
CREATE TABLE unknown.theirs ();
CREATE TABLE unknown.wider (id int);
CREATE TABLE unknown.narrower (id int, more int);
CREATE VIEW unknown.viewed AS SELECT 1 AS id WHERE false;
CREATE TABLE unknown.secret (id int);
CREATE TABLE unknown.secured AS SELECT 1 AS id;
CREATE TABLE unknown.locked (id int);
ALTER TABLE unknown.secured ENABLE ROW LEVEL SECURITY;
GRANT USAGE ON SCHEMA unknown TO reader;
GRANT SELECT ON ALL TABLES IN SCHEMA unknown TO reader;
REVOKE SELECT ON unknown.secret FROM reader;

CREATE SCHEMA alike;
CREATE TABLE alike.stored (dropped int, amount numeric, body varchar, id bigint PRIMARY KEY);
ALTER TABLE alike.stored DROP dropped, ALTER body SET STORAGE EXTERNAL;
INSERT INTO alike.stored SELECT n, repeat(md5(n::text), n * n), n FROM generate_series(1, 200, 9) n;
ALTER TABLE alike.stored ADD flag boolean DEFAULT true;
SELECT set_config(name, enumvals[cardinality(enumvals)], false) FROM pg_settings
  WHERE name = 'default_toast_compression';
CREATE TABLE alike.keyless AS SELECT flag, body || '' AS body, amount::text, id FROM alike.stored;
CREATE TABLE alike.divided (id int PRIMARY KEY) PARTITION BY HASH (id);
CREATE TABLE alike.half_0 PARTITION OF alike.divided FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE alike.half_1 PARTITION OF alike.divided FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO alike.divided SELECT generate_series(1, 20);

CREATE SCHEMA keys;
CREATE TABLE keys.widened (id bigint PRIMARY KEY);
CREATE TABLE keys.retyped (id text PRIMARY KEY);
CREATE TABLE keys.lost (id int, note text);
INSERT INTO keys.widened VALUES (1), (5000000000);
INSERT INTO keys.retyped VALUES ('1'), ('1.0');
INSERT INTO keys.lost VALUES (1, 'b');

CREATE TABLE twice (id int PRIMARY KEY DEFERRABLE, note text);
SQL

sub errors
{
	return $source->query('SELECT error FROM tandem.job_tables WHERE job_id = '
		  . last_job($source)
		  . ' ORDER BY table_name');
}

my $locker = $targets[1]->session;
$locker->query('BEGIN; LOCK unknown.locked');
$source->add_node(as_reader => $targets[1]->with(user => 'reader'));
is(verdict($source, 'as_reader', q{tables => '{unknown.*}'}),
	'f|0|0|0|0', 'tables that cannot be compared are not equal');
$locker->finish;
is_deeply(
	table_counts($source),
	{
		'unknown.fine' => 'done|0|0|0',
		map { ("unknown.$_" => 'failed|||') }
		  qw(ours theirs wider narrower viewed secret secured locked)
	},
	'... each fails alone');
like(errors(), $_, "... and says why: $_")
  for qr/ours does not exist on node "as_reader"/, qr/theirs does not exist on node "local"/,
  qr/wider on node "as_reader" has no column "more"/,
  qr/narrower on node "local" has no column "more"/,
  qr/viewed .* is not a table/, qr/SELECT privilege on table unknown\.secret/,
  qr/row security hides rows/,
  qr/unknown\.locked is locked/;
like(
	$source->attempt('SELECT tandem.repair(' . last_job($source) . ')')->{err},
	qr/could not compare 8 of its tables/,
	'a repair warns of them');
$source->fails(
	'SELECT '
	  . compare_call('as_reader', q{tables => '{unknown.secret}'}, 'fail_on_difference => true'),
	'22000',
	qr/could not be compared: 1 .*SELECT privilege/,
	'they raise an error with fail_on_difference');
is( $source->query(
		q{SELECT object
		    FROM tandem.preflight('sql', '{unknown.ours, unknown.theirs}', purpose => 'compare')}
	),
	"unknown.ours\nunknown.theirs",
	'preflight lists them');

for my $target (@targets)
{
	my $digest = $target->name;

	is(verdict($source, $target, q{tables => '{alike.*}'}),
		't|0|0|0|0', "$digest: order, storage and partitions make no difference");
	$target->query(
		"UPDATE alike.$_ SET body = overlay(body PLACING '!' FROM 900000) WHERE id = 199")
	  for qw(stored keyless);
	$target->query('UPDATE alike.divided SET id = id + 100 WHERE id <= 6');
	is(verdict($source, $target, q{tables => '{alike.*}'}),
		'f|7|7|1|0', '... but one byte of a long value does');
	is(repair($source), '7|7|1', '... which is repaired');
	is($target->query('SELECT sum(id) FROM alike.divided'), 210, '... also in partitions');
	is_deeply([ grep { !/divided|half/ } differences($source, $target, schema => 'alike') ],
		[], '... as plain queries confirm');

	verdict($source, $target, q{tables => '{keys.*}'});
	is_deeply(
		table_counts($source),
		{
			'keys.widened' => 'done|0|1|0',
			'keys.retyped' => 'done|0|1|0',
			'keys.lost' => 'done|1|1|0'
		},
		'keys of other types, or none');
	like(
		messages_of($source, last_job($source)),
		qr/keys\.lost has another key.*keys\.retyped has another key/s,
		'... are warned of');
	repair($source);
	same_data($source, $target, schema => 'keys');

	# A replica's writes are not checked against a deferrable key.
	for my $second (q{(1, 'a')}, q{(1, 'other')}, q{(1, 'a'), (1, 'a')})
	{
		$target->query(
			"SET session_replication_role = replica;
			 TRUNCATE twice;
			 INSERT INTO twice VALUES (1, 'a'), (2, 'b'), $second"
		);
		is(verdict($source, $target, q{tables => '{twice}'}),
			'f|0|0|0|0', "a key that is there twice is not equal: $second");
		is(verdict($source, 'local', q{tables => '{twice}'}, "source => '$digest'"),
			'f|0|0|0|0', '... nor on the source');
	}
	like(errors(), qr/has a key twice/, '... and the table says so');
}

my $words =
  "CREATE TABLE words (word text PRIMARY KEY, note text);
   INSERT INTO words VALUES ('caf\xc3\xa9', '\xc3\xbc');";
my $latin = new_database($cluster, 'latin', q{TEMPLATE template0 ENCODING 'LATIN1'});

$source->query($words);
$latin->query("CREATE EXTENSION pg_tandem; $words");
$source->add_node(latin => $latin);
is(verdict($source, $latin, q{tables => '{words}'}),
	't|0|0|0|0', 'the same text in another encoding is equal');
is(digest_of($source), 'portable', '... by the portable digest');
$latin->query(q{UPDATE words SET note = 'u'});
is(verdict($source, $latin, q{tables => '{words}'}), 'f|0|0|1|0', '... and other text is not');
is(run_script($source, $latin->with(client_encoding => 'LATIN1'))->{err},
	'', 'a script says which encoding it is in');
is( $latin->query('TABLE words'),
	$source->query('TABLE words'),
	'... so that it writes the right characters');

done_testing();
