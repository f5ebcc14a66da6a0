# Test the arguments and the conditions that a switchover refuses, and dry_run.  None of them may
# leave anything behind.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Switchover qw(new_server);

my ($old, $new) = map { new_server($_) } qw(old new);
my $move = TandemTest::Switchover->new('shop', $old, $new,
	sql => q{INSERT INTO ledger (entry) VALUES ('first'), ('second')});
my ($host, $source, $target) = ($move->host, $move->source, $move->target);
my $SEQUENCE = 'SELECT last_value FROM ledger_id_seq';
my $before = $move->observe;

# Tests that both the call and a dry run fail.
sub is_refused
{
	my ($arguments, $sqlstate, $pattern, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	$host->fails($move->call(%$arguments), $sqlstate, $pattern, $name);
	$host->fails($move->call(dry_run => 'true', %$arguments),
		$sqlstate, $pattern, '... also in a dry run');
	return;
}

sub is_unchanged
{
	my ($name) = @_;

	$move->catch_up;
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is_deeply($move->observe, $before, $name);
}

$host->fails("SELECT tandem.switchover($_->[0])", @$_[ 1, 2 ], "switchover($_->[0]) is refused")
  for [ q{'none', 'new'}, '42704', qr/stream "none"/ ],
  [ q{'s', 'nobody'}, '42704', qr/node "nobody"/ ],
  [ q{'s', 'local'}, '42704', qr/not a destination/ ],
  [ q{NULL, 'new'}, '22004', qr/stream/ ], [ q{'s', NULL}, '22004', qr/target/ ];
$host->fails($move->call($_ => 'NULL'), '22004', qr/$_/, "$_ may not be null")
  for qw(reverse max_pause verify dry_run);
$host->fails($move->call(max_pause => "'$_'"), '22023', qr/max_pause/, "max_pause may not be $_")
  for '0', '-1 s', '100000 years';
$host->fails(
	$move->call(accept => q{'{everything}'}),
	'22023',
	qr/everything.*large_objects/s,
	'accept takes only its three words');
$host->fails($move->call(accept => q{'{NULL}'}), '22004', qr/accept/, '... and no null');
$host->fails(
	"BEGIN; INSERT INTO ledger (entry) VALUES ('mine');" . $move->call,
	'40P01',
	qr/calling transaction/,
	'the caller may not have written');
is_unchanged('bad input has changed nothing');

my $position = $target->query($SEQUENCE);

$source->query(q{SELECT setval('ledger_id_seq', 500)});
is($host->query($move->call(dry_run => 'true')), '|s_reverse', 'a dry run has no pause');
is_unchanged('... and changes nothing');
is($target->query($SEQUENCE), $position, '... not even a sequence');

$target->query(q{UPDATE ledger SET entry = 'drift' WHERE id = 1});
is_refused({}, '22000', qr/differs.*1 changed/s, 'rows that differ are refused');
ok($host->attempt($move->call(dry_run => 'true', verify => 'false'))->{ok},
	'... unless verify is off');
is_unchanged('... and the target can be repaired');
$target->query(q{UPDATE ledger SET entry = 'first' WHERE id = 1});

$target->query('ALTER TABLE ledger ALTER entry DROP NOT NULL');
is_refused({ verify => 'false' }, '55000', qr/ledger\.entry/,
	'definitions that differ are refused');
$target->query('ALTER TABLE ledger ALTER entry SET NOT NULL');

$target->query(q{ALTER TABLE journal ADD CONSTRAINT picky CHECK (entry <> 'odd')});
$host->query(q{SELECT tandem.on_error('s', 'skip_change', sqlstate => '23514')});
$source->query(q{INSERT INTO journal VALUES (0, 'odd')});
$move->catch_up;
$target->query('ALTER TABLE journal DROP CONSTRAINT picky');
is_refused(
	{ verify => 'false' },
	'55000',
	qr/skipped changes.*replay_exceptions/s,
	'a skipped change is refused');
$host->query(q{SELECT tandem.replay_exceptions('s', 'new')});

$host->query(q{SELECT tandem.pause_stream('s')});
is_refused({}, '55000', qr/paused/, 'a paused destination is refused');
is($host->query('SELECT state FROM tandem.destinations'), 'paused', '... and stays paused');
$host->query(q{SELECT tandem.resume_stream('s')});
is_unchanged('none of that has left anything');

# The way back.
$target->query(
	q{SELECT count(pg_create_physical_replication_slot('taken' || n))
                   FROM generate_series(1, 10) n});
is_refused({}, '53400', qr/slot/, 'a target without a free slot is refused');
$target->query('SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots');

$target->query('ALTER SYSTEM SET wal_level = replica');
$new->restart;
is_refused({}, '55000', qr/wal_level.*reverse => false/s, '... and one that cannot be a source');
ok($host->attempt($move->call(dry_run => 'true', reverse => 'false'))->{ok},
	'... unless there is to be no way back');
$target->query('ALTER SYSTEM RESET wal_level');
$new->restart;
is_unchanged('nor has that');

# What no fence covers.
$source->query('CREATE UNLOGGED TABLE cache (id int PRIMARY KEY)');
is_refused({}, '55000', qr/cache.*unlogged_tables/s, 'an unlogged table is refused');
is_refused({ accept => q{'{large_objects, subscriptions}'} },
	'55000', qr/unlogged_tables/, '... whatever else is accepted');
$source->query('DROP TABLE cache; SELECT lo_create(7001)');
is_refused({}, '55000', qr/large_objects/, 'a large object is refused');
$source->query('SELECT lo_unlink(7001)');

my $feeder = new_database($new, 'feeder');

$feeder->query('CREATE TABLE journal (id int, entry text); CREATE PUBLICATION feed FOR ALL TABLES');
$source->query('CREATE SUBSCRIPTION feed CONNECTION '
	  . literal($feeder->conninfo)
	  . ' PUBLICATION feed WITH (copy_data = false)');
is_refused({}, '55000', qr/feed.*subscriptions/s,
	'a subscription that feeds the source is refused');
ok($host->attempt($move->call(dry_run => 'true', accept => q{'{subscriptions}'}))->{ok},
	'... unless it is accepted');
$source->query('DROP SUBSCRIPTION feed');
is_unchanged('nor has that');

# Destinations that do not have the source's rows.
sub refuses_other
{
	my ($name, $setup, $options, @expected) = @_;
	my $other = new_database($new, $name);

	$host->query("SELECT tandem.add_node('$name', "
		  . literal($other->conninfo)
		  . ", node_group => '$name')");
	$setup->($other);
	$host->query("SELECT tandem.add_destination('s', '$name'$options)");
	$host->fails("SELECT tandem.switchover('s', '$name', verify => false)",
		@expected, "a $name destination is refused");
	$host->query("SELECT tandem.drop_destination('s', '$name')");
	return;
}

refuses_other(
	'shared',
	sub { $_[0]->query($TandemTest::Writer::TABLES . q{INSERT INTO ledger VALUES (0, 'theirs')}) },
	q{, if_exists => 'append'},
	'0A000',
	qr/ledger/);
refuses_other(
	'masked',
	sub {
		$host->query(
			q{SELECT tandem.map_table('masked', 'ledger', expressions => '{"entry": "md5(entry)"}')}
		);
	},
	'',
	'0A000',
	qr/routed, masked or mapped/);
refuses_other('routed',
	sub { $host->query(q{SELECT tandem.route_by_column('routed', '{journal}', 'entry')}) },
	'', '0A000', qr/routed, masked or mapped/);

done_testing();
