# Test a switchover beside what it does not move: other streams and switchovers, tables and
# sequences outside its stream, and the user's triggers.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs       qw(unblock);
use TandemTest::PgBouncer  qw(skip_without_pgbouncer);
use TandemTest::Switchover qw(new_server);

skip_without_pgbouncer();

my ($old, $new) = map { new_server($_) } qw(old new);

sub new_move
{
	my ($name, %options) = @_;

	return TandemTest::Switchover->new($name, $old, $new, host => $new, %options);
}

# Adds the node "third", and a second stream "t" that leads there from the same source.
sub add_rival
{
	my ($move, $name) = @_;
	my $third = new_database($new, $name);

	$move->host->add_node(third => $third)->query(<<'SQL');
SELECT tandem.create_stream('t', source => 'old'); SELECT tandem.add_destination('t', 'third')
SQL
	return $third;
}

my $RIVAL = q{SELECT tandem.switchover('t', 'third', max_pause => '150 s', reverse => %s)};

# An event trigger that writes to a table runs into the fence, unless our own DDL gets past that.
my $move = new_move('audited', sql => <<'SQL');
CREATE TABLE ddl_log (id serial PRIMARY KEY, tag text);
CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql
  AS $$ BEGIN INSERT INTO public.ddl_log (tag) VALUES (tg_tag); END $$;
CREATE EVENT TRIGGER log_ddl ON ddl_command_end EXECUTE FUNCTION log_ddl();
SQL
for my $way (qw(there back))
{
	unlike($move->switch_over->{err}, qr/WARNING/, "a database that logs its DDL is moved $way");
	$move->is_at_rest('... and all is finished');
}
$move->drop_streams;

# Two calls at once, of which one fails in the middle of its work on the source.
$move = new_move('racing');
add_rival($move, 'racing_third');
my $blocker = $move->source->session;
$blocker->query(q{SELECT pg_advisory_lock(hashtext('pg_tandem schema'), 0)});
my @calls = map { $move->host->background($_) } $move->call, sprintf $RIVAL, 'true';
$move->source->wait_for(
	q{SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted}, 2);
$blocker->finish;
is(join(' ', sort map { $_->finish->{sqlstate} || 'done' } @calls),
	'55006 done', 'of two switchovers of the same tables, one gives way');
$move->wait_until_settled;
$move->drop_streams;

$move = new_move('twice');
my $third = add_rival($move, 'twice_third');
$move->switch_over(reverse => 'false');
$move->host->fails(
	sprintf($RIVAL, 'false'),
	'55000',
	qr/"old" takes no writes to table public\.journal/,
	'a source that has been left cannot be left again');
is($third->query(q{SELECT count(*) FROM pg_trigger}), 0, '... and that changes nothing');
$move->drop_streams;

# The rival is held with its pause about to begin, while the first call runs to its end.
$move = new_move('overtaken');
$third = add_rival($move, 'overtaken_third');
$move->host->query(<<'SQL');
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
  AS $$ BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NEW; END $$;
CREATE TRIGGER hold BEFORE UPDATE ON tandem.switchover_state FOR EACH ROW
  WHEN (NEW.target = 'third' AND NEW.step = 'pausing') EXECUTE FUNCTION hold();
SQL
$blocker = $move->host->session;
$blocker->query('SELECT pg_advisory_lock(7)');
my $call = $move->host->background(sprintf $RIVAL, 'false');
$move->host->wait_for(q{SELECT count(*) FROM pg_locks WHERE objid = 7 AND NOT granted}, 1);
$move->switch_over(reverse => 'false');
$blocker->finish;
like($call->finish->{err}, qr/takes no writes/, 'a switchover that another overtakes is undone');
is( join(' ', map { $move->probe($_) } $move->target, $move->source, $third),
	'25006 writable 25006',
	'... and one node takes writes');
$move->drop_streams;

# A pooler moves all that its clients do.
$move = new_move(
	'halves',
	sql => 'CREATE TABLE other (id int PRIMARY KEY); CREATE SEQUENCE number; '
	  . q{SELECT setval('number', 5)},
	own => 'CREATE SEQUENCE number',
	stream => q{tables => '{ledger, journal}'},
	pooler => {});
$move->host->query(<<'SQL');
SELECT tandem.create_stream('t', '{other}', 'old'); SELECT tandem.add_destination('t', 'new')
SQL
$move->host->fails(
	$move->call, '55000',
	qr/stream "t" also leads from node "old" to node "new"/,
	'a pool cannot be moved by one of two streams');
$move->host->query(q{SELECT tandem.drop_stream('t')});
like(
	$move->switch_over->{err},
	qr/WARNING: .* does not move table public\.other/,
	'a table that stays behind is named');
is($move->pool->query(q{SELECT nextval('number')}), 6, 'a sequence of no table moves too');
$move->drop_streams;

# The target's own table is left out of the way back, but its name is not left out for good.
$move = new_move('own', own => 'CREATE TABLE report (id int PRIMARY KEY)');
like($move->switch_over->{err}, qr/WARNING: .* public\.report, .* own/, 'an own table is named');
like(
	$move->switch_over->{err},
	qr/WARNING: .* does not move table public\.report/,
	'... also when it stays behind');
$move->target->query('DROP TABLE report');
$move->source->query('CREATE TABLE report (id int PRIMARY KEY); INSERT INTO report VALUES (1)');
$move->switch_over;
is($move->source->query('TABLE report'), 1, 'a later table of its name is moved');
$move->target->fails('INSERT INTO report VALUES (2)', '25006', qr/"new"/, '... and fenced');

$move->source->query(<<'SQL');
CREATE TRIGGER again BEFORE UPDATE ON report
  FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
ALTER TABLE report ENABLE REPLICA TRIGGER again;
SQL
like(
	$move->host->attempt($move->call(dry_run => 'true'))->{err},
	qr/WARNING: .*trigger again of table public\.report on node "new" will act/,
	'a trigger that fires for replicas is named');
$move->drop_streams;

# Whether a cycling sequence that others use may be set depends on the rows, which the pause must
# not read.  A lock on a table that has them would hold it up.
my $RING = 'CREATE SEQUENCE ring MAXVALUE 100 CYCLE;';
my $TURNS = q{(id int PRIMARY KEY DEFAULT nextval('ring'))};

$move = new_move(
	'cycling',
	sql => "$RING CREATE TABLE turn $TURNS; INSERT INTO turn DEFAULT VALUES",
	own => "$RING CREATE TABLE own $TURNS",
	stream => q{tables => '{ledger, journal, turn}'});
($call, $blocker) = $move->start_until('pausing', max_pause => q{'40 s'});
$move->source->query('INSERT INTO turn DEFAULT VALUES');
my $locker = $move->target->session;
$locker->query('BEGIN; LOCK own');
unblock($blocker);
ok($call->finish->{ok}, 'the pause reads no rows for a cycling sequence');
$locker->finish;
is($move->target->query(q{SELECT nextval('ring')}), 3, '... and sets it');
$move->drop_streams;

# No extension of contrib has a configuration table, so one is given what its script would make.
my $EXTENSION = <<'SQL';
CREATE EXTENSION tcn;
CREATE TABLE settings (name text PRIMARY KEY);
ALTER EXTENSION tcn ADD TABLE settings;
UPDATE pg_extension SET extconfig = ARRAY['settings'::regclass::oid], extcondition = '{""}'
 WHERE extname = 'tcn';
SQL
my $SETTINGS = q{SELECT string_agg(name, ' ' ORDER BY name) FROM settings};

$move = new_move('configured', sql => $EXTENSION, own => $EXTENSION);
($call, $blocker) = $move->start_until('pausing');
$move->source->query(q{INSERT INTO settings VALUES ('late')});
unblock($blocker);
is($call->finish->{sqlstate}, '40001', "a write to an extension's table undoes the call");
$move->switch_over;
$move->target->fails(
	q{INSERT INTO settings VALUES ('lost')}, '25006',
	qr/"new"/, '... and after the next one, that table is fenced');
$move->source->query(q{INSERT INTO settings VALUES ('new')});
$move->switch_over;
is($move->source->query($SETTINGS), 'late new', '... and its rows move both ways');

# The slots are counted before anything is changed.
$new->append_conf('postgresql.conf', 'max_worker_processes = 4');
$new->restart;
$move->catch_up;
$move->host->fails($move->call, '53400', qr/too few background worker/, 'it needs worker slots');

# Dropping a stream by force takes the record with it.
$move->host->query(<<'SQL');
INSERT INTO tandem.switchover_state (stream_id, target, target_token, step)
SELECT stream_id, 'new', '', 'undoing' FROM tandem.stream
SQL
like(
	$move->host->attempt(q{SELECT tandem.drop_stream('s', force => true)})->{err},
	qr/WARNING: .*switchover of stream "s" is given up at step "undoing"/,
	'a switchover is not given up silently');

done_testing();
