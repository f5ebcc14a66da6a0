# Test that a cutover is refused while anybody writes or the rows differ, and that otherwise it
# leaves the target equal to the source and detached from the stream.

use strict;
use warnings;

use IPC::Run;
use TandemTest;
use Test::More;

my $old =
  new_cluster('old', wal_level => 'logical', max_prepared_transactions => 2, autovacuum => 'off');
my $new = new_cluster('new');
my $source = new_database($old, 'source')
  ->load_cases(qw(identity_and_sequences large_objects materialized_views));
my $target = new_database($new, 'target');

IPC::Run::run([ qw(pgbench -i -q -I dtp), $source->conninfo ], '>&', \my $said)
  or BAIL_OUT('pgbench failed');
$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
INSERT INTO pgbench_branches VALUES (1, 0);
INSERT INTO pgbench_tellers SELECT n, 1, 0 FROM generate_series(1, 10) n;
INSERT INTO pgbench_accounts SELECT n, 1, 0 FROM generate_series(1, 5000) n;
ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY;
CREATE TABLE "Odd.*""Name" (id serial PRIMARY KEY);
CREATE SEQUENCE rewound;
SELECT setval('rewound', 100), lo_from_bytea(700001, 'stays'),
  lo_from_bytea(700002, 'goes'), lo_from_bytea(700003, 'changes');
SELECT lo_from_bytea(700004, 'gets a comment');
SQL
$source->add_node(new => $target);
$source->query(
	q{SELECT tandem.create_stream('move', full_identity => true);
	  SELECT tandem.add_destination('move', 'new')}
);

my $cutover = q{SELECT tandem.cutover('move', 'new')};
my $write_locks =
  q{FROM pg_locks WHERE mode = 'ShareLock' AND relation = 'pgbench_tellers'::regclass AND granted};

sub goes_on
{
	my ($name) = @_;
	my $id = $source->query(q{INSERT INTO "Odd.*""Name" DEFAULT VALUES RETURNING id});

	$source->query(q{SELECT tandem.catch_up('move')});
	return is($target->query(q{SELECT max(id) FROM "Odd.*""Name"}), $id, $name);
}

$source->fails(
	q{SELECT tandem.cutover('move', 'nobody')},
	'42704',
	qr/not a destination/,
	'an unknown target is refused');
$source->fails(q{SELECT tandem.cutover('move', 'new', NULL)},
	'22004', qr/verify/, '... and so is a null');

my $pgbench = IPC::Run::start(
	[ qw(pgbench -n -c 2 -T 600 -R 200), $source->with(application_name => 'pgbench')->conninfo ],
	'>&', \$said);
$target->wait_for('SELECT count(*) > 20 FROM pgbench_history');
$source->fails(
	$cutover, '55006',
	qr/written by process \d+ \(role postgres, pgbench\)/,
	'it refuses under pgbench');
goes_on('... and the stream goes on');
$pgbench->kill_kill;
unlike($said, qr/abort|error/i, '... as does pgbench');
$source->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'}, 0);

my $writer = $source->session;
my $pid =
  $writer->query('BEGIN; UPDATE pgbench_branches SET bbalance = 1; SELECT pg_backend_pid()');
$source->fails(
	$cutover, '55006',
	qr/pgbench_branches is being written by process $pid /,
	'an open transaction is named');
$writer->query(q{PREPARE TRANSACTION 'forgotten'});
$source->fails($cutover, '55006', qr/prepared transaction 'forgotten'/, 'a prepared one is named');
$writer->query(q{COMMIT PREPARED 'forgotten'});
$source->fails(
	"BEGIN; UPDATE pgbench_branches SET bbalance = 2; $cutover",
	'40P01',
	qr/calling transaction/,
	'so is the caller');

# Starts a cutover, and blocks it with a lock on the target after it has locked out the writers.
sub blocked_cutover
{
	my $lock_holder = $target->session;

	$source->wait_for("SELECT count(*) $write_locks", 0);
	$lock_holder->query('BEGIN; SELECT count(*) FROM materialized_views.z_per_shop');

	my $call = $source->background($cutover);
	$target->wait_for(q{SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'relation'},
		1);
	return ($call, $lock_holder);
}

my ($call, $lock_holder) = blocked_cutover();
$writer->query('UPDATE pgbench_tellers SET tbalance = 5 WHERE tid = 1');
like(
	$call->finish->{err},
	qr/55006.*pgbench_tellers is about to be written by process $pid /s,
	'a late writer gets through, and is named');
$lock_holder->finish;

($call, $lock_holder) = blocked_cutover();
$source->query("SELECT pg_terminate_backend(pid) $write_locks");
like(
	$call->finish->{err},
	qr/55006.*kept writers out has ended/s,
	'it refuses if its locks are lost');
$lock_holder->finish;

($call, $lock_holder) = blocked_cutover();
$call->signal('INT');
is($call->finish->{sqlstate}, '57014', 'it can be cancelled');
$source->wait_for("SELECT count(*) $write_locks", 0);
$lock_holder->finish;

($call, $lock_holder) = blocked_cutover();
$writer->query('CREATE TABLE latecomer (id int PRIMARY KEY); INSERT INTO latecomer VALUES (1)');
$lock_holder->finish;
like(
	$call->finish->{err},
	qr/55006.*latecomer was created/s,
	'it refuses if a table appears meanwhile');
goes_on('the stream has outlived all that');

$target->query('UPDATE pgbench_tellers SET tbalance = -1 WHERE tid = 2');
$source->fails(
	$cutover, '22000',
	qr/differs.*0 extra and 1 changed/s,
	'it refuses a target that differs');

# The compare is held before it begins, by any open transaction, and then as it stores that
# difference.
for my $hold ('SELECT pg_current_xact_id()', 'LOCK tandem.difference IN SHARE MODE')
{
	$lock_holder = $source->session;

	my $holder_pid = $lock_holder->query("BEGIN; $hold; SELECT pg_backend_pid()") =~ s/.*\n//sr;
	$call = $source->background($cutover);
	$source->wait_for(
		"SELECT count(*) > 0 FROM pg_stat_activity WHERE $holder_pid = ANY (pg_blocking_pids(pid))"
	);
	$writer->query('UPDATE pgbench_tellers SET tbalance = tbalance + 1 WHERE tid = 1');
	like(
		$call->finish->{err},
		qr/55006.*by process $pid /s,
		"a writer ends a cutover that waits behind $hold");
	$lock_holder->finish;
	$source->wait_for(q{SELECT count(*) FROM tandem.jobs WHERE state = 'running'}, 0);
}
is($source->query('SELECT state FROM tandem.jobs ORDER BY job_id DESC LIMIT 1'),
	'cancelled', '... and its compare');
$writer->finish;
$source->query(q{SELECT tandem.resync('move', 'new', '{pgbench_tellers}')});

$source->query(<<'SQL');
SELECT setval('rewound', 7), lo_unlink(700002), lo_put(700003, 200000, 'far out'),
  lo_from_bytea(700005, ''), lo_from_bytea(700006, 'new');
COMMENT ON LARGE OBJECT 700004 IS 'it''s here';
UPDATE materialized_views.sales SET amount = amount + 100;
REFRESH MATERIALIZED VIEW materialized_views.z_per_shop;
REFRESH MATERIALIZED VIEW materialized_views.a_summary;
SQL
my $version = 'SELECT xmin FROM pg_largeobject WHERE loid = 700001';
my $untouched = $target->query($version);
$source->query($cutover);
same_data($source, $target, name => 'without writers, all ends in sync');
for my $sql (
	q{SELECT schemaname, sequencename, last_value FROM pg_sequences
	    WHERE schemaname !~ '^tandem' ORDER BY 1, 2},
	q{SELECT oid, md5(lo_get(oid)), obj_description(oid, 'pg_largeobject')
	    FROM pg_largeobject_metadata ORDER BY 1},
	'SELECT * FROM materialized_views.a_summary a ORDER BY a')
{
	is($target->query($sql), $source->query($sql), "... by $sql" =~ s/\s+/ /gr);
}
is($target->query($version), $untouched, 'an object that was the same did not travel');
is($source->query('SELECT count(*) FROM tandem.destinations'), 0, 'the destination is detached');
$source->query(q{SELECT tandem.drop_stream('move'); SELECT tandem.unfence('local')});

my $part = new_database($new, 'part');
$part->query(q{CREATE TABLE own (id int); SELECT lo_from_bytea(700001, 'mine')});
$source->add_node(part => $part);
$source->query(<<'SQL');
CREATE TABLE family (id serial PRIMARY KEY);
CREATE TABLE outcast (PRIMARY KEY (id)) INHERITS (family);
SELECT tandem.create_stream('some', '{family}', exclude => '{outcast}');
SELECT tandem.add_destination('some', 'part');
INSERT INTO family DEFAULT VALUES;
INSERT INTO outcast DEFAULT VALUES;
SELECT tandem.cutover('some', 'part', fence => false);
SQL
is( $part->query(
		q{SELECT id, nextval('family_id_seq'), encode(lo_get(700001), 'escape') FROM family}),
	'1|3|mine',
	'a stream of some tables minds only those');

$source->query(
	q{DELETE FROM ONLY family; SELECT tandem.add_destination('some', 'part', copy => false)});
$source->fails(q{SELECT tandem.cutover('some', 'part')},
	'22000', qr/1 extra/, 'a difference that is refused');
$source->query(q{SELECT tandem.cutover('some', 'part', verify => false)});
is($source->query('SELECT count(*) FROM tandem.destinations'), 0,
	'... passes with verify => false');

# Ordinary roles, and a target that has a table and a large object of its own.
$_->query(q{CREATE ROLE mover LOGIN REPLICATION PASSWORD 'secret'}) for $source, $target;
my @owned = map { new_database($_, 'owned', 'OWNER mover')->with(user => 'mover') } $old, $new;
$owned[0]->query(
	q{CREATE TABLE items (id serial PRIMARY KEY);
	  CREATE MATERIALIZED VIEW tally AS SELECT count(*) FROM items}
);
$owned[1]->query(q{CREATE TABLE own AS SELECT lo_from_bytea(700001, 'mine')});
$source->add_node(here => $owned[0])->add_node(there => $owned[1]);
$source->query(
	q{SELECT tandem.create_stream('plain', source => 'here');
	  SELECT tandem.add_destination('plain', 'there')}
);
$owned[0]->query(q{INSERT INTO items DEFAULT VALUES; SELECT lo_from_bytea(700002, 'yours')});
like(
	$source->attempt(q{SELECT tandem.cutover('plain', 'there')})->{err},
	qr/WARNING.*keeps the large objects that only it has: 1/,
	'what may be the target\'s own is reported');
is( $owned[1]->query(
		q{SELECT encode(lo_get(700001) || lo_get(700002), 'escape'), nextval('items_id_seq'), count
		    FROM tally}
	),
	'mineyours|2|1',
	'... and kept; the nodes need no superuser');

done_testing();
