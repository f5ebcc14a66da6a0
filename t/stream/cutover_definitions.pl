# Test that a cutover refuses a target whose definitions differ, unless they did so when the
# destination was added, and that the repair in its hint is the cure.  Most streams here have
# ddl => 'stop', since they would otherwise leave the source's DDL no difference to make.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host wait_for_state leftovers);
use TandemTest::Split   qw(take_down bring_up);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLES = <<'SQL';
CREATE TYPE status AS ENUM ('new');
CREATE TABLE account (id serial PRIMARY KEY, email text, status status);
CREATE TABLE log (line text);
SQL
my $source = new_host($cluster, 'source', $TABLES . <<'SQL');
CREATE ROLE reporter;
INSERT INTO account (email) VALUES ('ann');
CREATE MATERIALIZED VIEW tally AS SELECT count(*) FROM account;
SQL

# The source goes on being changed, and its dump is compared, so it gets no fence.
sub cutover_sql
{
	my ($target, $more, $stream) = @_;

	return sprintf(
		q{SELECT tandem.cutover('%s', '%s', fence => false%s)},
		$stream // 's',
		$target->name,
		$more // '');
}

# Tests that a cutover is refused for exactly these differences, and returns its error.
sub refuses
{
	my ($target, $differences, $name, $stream) = @_;
	my $result = $source->attempt(cutover_sql($target, ', verify => false', $stream));

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	like($result->{err}, qr/55000.*On the target, \Q$differences\E\. The stream goes on/s, $name);
	return $result->{err};
}

# Tests that a cutover succeeds, with warnings about exactly these definitions.
sub passes
{
	my ($target, $warnings, $name, $more, $stream) = @_;
	my $result = $source->attempt(cutover_sql($target, $more, $stream));
	my @found = $result->{err} =~ /WARNING: +\w+: (.* is (?:missing|extra|changed|unreadable)) on/g;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is($result->{ok} ? join('; ', @found) : $result->{err}, $warnings, $name);
}

# Runs the statement in the hint of an error.
sub follow_hint
{
	my ($error) = @_;
	my ($call) = $error =~ /Run (SELECT .*\);) and call again/ or return fail("no cure: $error");

	return $source->query($call);
}

sub add_destination
{
	my ($target, $more, $stream) = @_;

	return $source->query(
		sprintf(
			q{SELECT tandem.add_destination('%s', '%s'%s)},
			$stream // 's',
			$target->name,
			$more // ''));
}

# Starts a cutover, and returns it when it waits to refresh a view, with the session in its way.
sub blocked_cutover
{
	my ($target) = @_;
	my $reader = $target->session;

	$reader->query('BEGIN; TABLE tally');

	my $call = $source->background(cutover_sql($target));

	$target->wait_for(
		q{SELECT count(*) FROM pg_locks WHERE relation = 'tally'::regclass
		                  AND NOT granted}, 1);
	return ($call, $reader);
}

$source->query(q{SELECT tandem.create_stream('s', full_identity => true, ddl => 'stop')});

# A deployment on the source.
my $plain = new_target($source, $cluster, 'plain');
my $accepting = new_target($source, $cluster, 'accepting');
my $following = new_target($source, $cluster, 'following');

add_destination($_) for $plain, $accepting;
$source->query(q{SELECT tandem.create_stream('follows', full_identity => true)});
add_destination($following, '', 'follows');
$source->query(<<'SQL');
CREATE UNIQUE INDEX account_email ON account (email);
ALTER TABLE account ALTER email SET NOT NULL, ENABLE ROW LEVEL SECURITY;
GRANT SELECT ON account TO reporter;
CREATE VIEW emails AS SELECT email FROM account;
CREATE SEQUENCE invoice_no;
CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY);
CREATE TABLE later (id serial PRIMARY KEY, note text);
CREATE TABLE later_keyless (note text);
INSERT INTO scratch VALUES (1);
INSERT INTO account (email) VALUES ('bob');
SELECT setval('invoice_no', 500), lo_from_bytea(7001, 'new');
SQL

passes($following, '', 'a stream that follows the deployment needs no repair', '', 'follows');
$source->query(q{SELECT tandem.drop_stream('follows'); REFRESH MATERIALIZED VIEW tally});
same_data($source, $following, definitions => 1, name => '... and its target is the source');

my $error = refuses(
	$plain,
	'table public.account is changed; grant public.account to reporter is missing; '
	  . 'column public.account.email is changed; index public.account_email is missing; '
	  . 'view public.emails is missing; and tandem.compare_schema() shows 2 more',
	'DDL on the source refuses a cutover, even without verify');
is( $plain->query(
		'TABLE tally; SELECT last_value FROM account_id_seq;
		 SELECT oid FROM pg_largeobject_metadata'
	),
	"1\n1",
	'... which has changed nothing');
like($error, qr/repair_schema\('plain'\);/, '... and the hint drops nothing');
$source->fails(cutover_sql($plain, ', accept_definitions => NULL'),
	'22004', qr/accept_definitions/, 'a null does not accept');
follow_hint($error);

$plain->query('CREATE UNIQUE INDEX stricter ON later (note)');
$error = refuses($plain, 'index public.stricter is extra', 'an extra unique index refuses');
follow_hint($error);

my $holder = $plain->session;

$plain->query('CREATE INDEX faster ON later (note)');
$holder->query('BEGIN; REFRESH MATERIALIZED VIEW tally');
like(
	$source->attempt(cutover_sql($plain))->{err},
	qr/55000.*public\.tally is unreadable.*Call again when/s,
	'so does an object that cannot be read');
$holder->finish;

# The SHARE locks stop none of this DDL.
for my $case ([ $source, 'missing' ], [ $plain, 'extra' ])
{
	my ($node, $kind) = @$case;
	my ($call, $reader) = blocked_cutover($plain);

	$node->query('CREATE FUNCTION late() RETURNS int LANGUAGE sql RETURN 1');
	$reader->finish;
	like(
		$call->finish->{err},
		qr/55000.*function public\.late\(\) is $kind/s,
		'DDL on node ' . $node->name . ' during the cutover refuses it');
	is($plain->query('TABLE tally'), 1, '... before the view is committed');
	$node->query('DROP FUNCTION late');
}

passes($plain, 'index public.faster is extra', 'an extra plain index is only a warning');
$plain->query('DROP INDEX faster');
$source->query('REFRESH MATERIALIZED VIEW tally');
same_data($source, $plain, definitions => 1, name => '... and the rest is the source\'s');

$source->query(join '', map { "CREATE VIEW v$_ AS SELECT 1;" } 1 .. 30);

my $result = $source->attempt(cutover_sql($accepting, ', accept_definitions => true'));

ok($result->{ok}, 'accept_definitions cuts over') or diag($result->{err});
is(scalar(() = $result->{err} =~ / is (?:missing|changed) on node "accepting"/g),
	20, '... with a bounded number of warnings');
like($result->{err}, qr/further definitions differ on node "accepting": 17/, '... and a count');
$source->query(q{SELECT tandem.drop_stream('s')});

# Targets that differ from the start.
$source = new_host($cluster, 'second', $TABLES . <<'SQL');
CREATE INDEX by_email ON account (email);
CREATE VIEW emails AS SELECT email FROM account;
INSERT INTO account (email) VALUES ('ann');
SELECT tandem.create_stream('s', full_identity => true, ddl => 'stop');
SQL

my $OWN = $TABLES . 'ALTER TABLE account ALTER email TYPE varchar(99); CREATE TABLE own ();';
my $CHOSEN = 'column public.account.email is changed; index public.by_email is missing';
my %modes =
  map { $_ => new_target($source, $cluster, "with_$_", $OWN) } qw(error truncate append attach);

add_destination($modes{$_}, ", if_exists => '$_'") for qw(error truncate append);
$modes{attach}->query(q{INSERT INTO account (email) VALUES ('ann')});
add_destination($modes{attach}, ', copy => false');
$modes{$_}->query('ALTER TABLE own ADD more int') for keys %modes;

$modes{error}->query('DROP VIEW emails');
$error = refuses(
	$modes{error},
	'view public.emails is missing',
	'what the load has created is not in the baseline');
like($error, qr/also repairs .* column public\.account\.email/, '... and the hint warns');
follow_hint($error);
$modes{error}->query('DROP INDEX by_email');
refuses($modes{error}, 'index public.by_email is missing', 'nor is what has been repaired');

$source->query(q{ALTER TABLE account ALTER email SET DEFAULT 'none'});
refuses(
	$modes{truncate},
	'column public.account.email is changed',
	'nor is an object that the source has altered again');
$source->query(q{ALTER TABLE account ALTER email DROP DEFAULT});

$modes{truncate}->query('ALTER TABLE log ADD CONSTRAINT short CHECK (length(line) < 9)');
$error = refuses($modes{truncate}, 'constraint public.log.short is extra', 'a new check refuses');
like(
	$error,
	qr/by hand, .* such as table public\.own\. Run SELECT \S+\('with_truncate'\);/,
	'... and the hint keeps the target\'s own table');
$modes{truncate}->query('ALTER TABLE log DROP CONSTRAINT short');

$source->query(q{SELECT tandem.resync('s', 'with_append')});
passes($modes{$_}, "$CHOSEN; table public.own is extra", "if_exists => '$_' keeps differences")
  for qw(truncate append);
passes(
	$modes{attach},
	"$CHOSEN; view public.emails is missing; table public.own is extra",
	'so does copy => false');
is($modes{attach}->query(q{SELECT to_regnamespace('tandem_meta') IS NULL}),
	't', 'the baseline goes with the destination');
$source->query(q{SELECT tandem.drop_destination('s', 'with_error')});

my $SHORT = 'ALTER TABLE log ADD CONSTRAINT short CHECK (length(line) < 9);';
my $replaced = new_target($source, $cluster, 'replaced', $OWN . $SHORT);

add_destination($replaced, q{, if_exists => 'replace'});
$replaced->query("$SHORT DROP INDEX by_email");
refuses(
	$replaced,
	'index public.by_email is missing; constraint public.log.short is extra',
	q{what if_exists => 'replace' has removed is not in the baseline});
$source->query(q{SELECT tandem.drop_destination('s', 'replaced')});

# A load that is cut short, with DDL on the source before it goes on.
my $slow = new_target($source, $cluster, 'slow', $OWN . <<'SQL');
CREATE FUNCTION hold() RETURNS bool LANGUAGE sql RETURN pg_advisory_xact_lock_shared(1) IS NOT NULL;
ALTER TABLE account ADD CONSTRAINT held CHECK (hold());
SQL

$holder = $slow->session;
$holder->query('SELECT pg_advisory_lock(1)');
add_destination($slow, ', wait => false');
$slow->wait_for(q{SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted}, 1);
$source->query(
	q{CREATE INDEX during ON account (status);
	  SELECT pg_cancel_backend(pid) FROM tandem.job WHERE target = 'slow'}
);
wait_for_state($source, $slow, 'stopped');
$holder->finish;
$source->query(q{SELECT tandem.resume_stream('s')});
wait_for_state($source, $slow, 'streaming');
refuses($slow, 'index public.during is missing', 'DDL during a resumed load is not the user\'s');
$source->query(q{DROP INDEX during; SELECT tandem.drop_destination('s', 'slow')});

# The copy cannot create an index whose name is taken.
my $taken = new_target($source, $cluster, 'taken', 'CREATE SEQUENCE by_email');

add_destination($taken);
passes(
	$taken,
	'index public.by_email is missing; sequence public.by_email is extra',
	'what a copy has left out with a warning is only a warning');

# An object that cannot be read does not fail add_destination, and is not recorded.
my $locked = new_target($source, $cluster, 'locked', $OWN . 'CREATE VIEW emails AS SELECT 1');

$holder = $locked->session;
$holder->query('BEGIN; ALTER VIEW emails RENAME TO other');
add_destination($locked, ', copy => false');
$holder->finish;
like(
	$source->attempt(cutover_sql($locked, ', verify => false'))->{err},
	qr/55000.*On the target, view public\.emails is changed/s,
	'an object that was locked is not in the baseline');

$source->query(q{SELECT tandem.drop_destination('s', 'locked')});
$holder = $locked->session;

# This catalog has no cache, so its lock never holds up a new connection.
$holder->query('BEGIN; LOCK pg_policy');
$source->fails(
	q{SELECT tandem.add_destination('s', 'locked', copy => false)},
	'40001',
	qr/could not read the definitions/,
	'a destination is not added while its definitions cannot be read at all');
$holder->finish;
is(leftovers($locked), '', '... and that leaves nothing');
add_destination($locked, ', copy => false');
take_down($locked);
like(
	$source->attempt(q{SELECT tandem.alter_stream('s', add_tables => '{log}')})->{err},
	qr/WARNING: .*could not record in which definitions/,
	'tables that are added while a target is down give a warning');
bring_up($locked);
$source->query(q{SELECT tandem.drop_stream('s')});

# A stream of some tables of another node, for an ordinary role, which gains tables.
$source->query(q{CREATE ROLE mover LOGIN REPLICATION});

my ($far, $part) =
  map { new_database($cluster, $_, 'OWNER mover')->with(user => 'mover') } qw(far part);
my $EVENT_1 = 'CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (10)';

$far->query(<<'SQL');
CREATE TABLE "it's" (id int PRIMARY KEY, secret text);
CREATE TABLE gone (id int PRIMARY KEY);
CREATE TABLE added (id int PRIMARY KEY, note text NOT NULL);
CREATE TABLE event (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE event_1 PARTITION OF event FOR VALUES FROM (0) TO (10);
CREATE TABLE event_2 PARTITION OF event FOR VALUES FROM (10) TO (20);
CREATE TABLE event_3 PARTITION OF event FOR VALUES FROM (20) TO (30);
INSERT INTO event VALUES (1), (11);
SQL
$part->query('CREATE TABLE added (id int PRIMARY KEY, note text); CREATE TABLE own ()');
$source->add_node(far => $far)->add_node(part => $part);
$source->query(
	q{SELECT tandem.create_stream('some', ARRAY['"it''s"', 'gone', 'event'], 'far', '{event_3}',
	    ddl => 'stop')});
add_destination($part, ', owners => false', 'some');
$_->query('DROP TABLE gone, event_1') for $part, $far;
$far->query(
	q{CREATE INDEX odd ON "it's" (secret); GRANT SELECT ON event TO reporter;
	  CREATE VIEW outside AS SELECT 1}
);
$source->query(q{SELECT tandem.alter_stream('some', add_tables => ARRAY['added', '"it''s"'])});
$source->query(q{SELECT tandem.catch_up('some')});
$part->query($EVENT_1);
$error = refuses(
	$part,
	'table public.event_1 is extra; index public.odd is missing',
	'only a stream\'s tables count, and adding one again accepts nothing', 'some');
$part->query('DROP TABLE event_1; CREATE INDEX odd ON "it\'s" (secret)');
passes($part, 'column public.added.note is changed', 'an added table may differ', '', 'some');
$part->query($EVENT_1);
follow_hint($error);
is( $part->query(
		q{SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class
		    WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND relacl IS NULL}),
	"added event_2 it's own",
	'the hint has the stream\'s source, tables and owners');

# A masked destination of the whole database, to which another stream later brings its tables.
my $masked = new_database($cluster, 'masked');

$source->query(sprintf(<<'SQL', literal($masked->conninfo)));
SELECT tandem.add_node('masked', %s, node_group => 'staging');
SELECT tandem.map_table('staging', 'account', expressions => '{"email": "md5(email)"}',
  exclude_columns => '{status}');
SELECT tandem.create_stream('s', ddl => 'stop');
SQL
add_destination($masked);
$far->query(<<'SQL');
CREATE SCHEMA other;
CREATE TYPE other.mood AS ENUM ('fine');
CREATE FUNCTION other.one(int, other.mood) RETURNS int LANGUAGE sql RETURN 1;
CREATE TABLE other.t (id serial PRIMARY KEY, n int DEFAULT other.one(1, 'fine'));
SQL
$source->add_node(masked_too => $masked);
$source->query(
	q{SELECT tandem.create_stream('other', '{other.t}', 'far');
	  SELECT tandem.add_destination('other', 'masked_too');
	  CREATE INDEX by_id ON account (id, email)}
);
follow_hint(
	refuses($masked, 'index public.by_id is missing', 'masks and other streams refuse nothing'));
$result = $source->attempt(cutover_sql($masked));
ok($result->{ok}, '... and the cutover passes after the repair') or diag($result->{err});

done_testing();
