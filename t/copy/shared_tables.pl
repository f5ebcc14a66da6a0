# Test shared tables, in which the target also holds rows that are not the source's.  No call may
# delete those rows, and a call that is refused must have changed nothing.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(start_copy block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host catch_up leftovers);
use TandemTest::Split   qw(take_down bring_up);

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $TABLES = <<'SQL';
CREATE TABLE account (id int PRIMARY KEY, tenant int NOT NULL);
CREATE TABLE note (id int PRIMARY KEY, account int NOT NULL);
SQL
my $OURS = 'INSERT INTO account VALUES (1, 1), (2, 1); INSERT INTO note VALUES (1, 1);';
my $OTHERS = 'INSERT INTO account VALUES (101, 9), (102, 9);';
my $SHARED = qr/table public\.\w+ on .* also holds rows that are not/;
my $cases = 0;

# A new source with the rows of tenant 1, and a target "t" in which $sql has run.
sub new_pair
{
	my ($sql) = @_;
	my $source = new_host($cluster, 'source' . ++$cases, $TABLES . $OURS);
	my $target = new_database($cluster, "target$cases");

	$target->query($TABLES . $sql);
	return ($source->add_node(t => $target), $target);
}

sub ids
{
	my ($database, $table) = @_;

	return $database->query('SELECT array_agg(id ORDER BY id) FROM ' . ($table // 'account'));
}

sub wait_for_error
{
	my ($source) = @_;

	$source->wait_for('SELECT state FROM tandem.destinations', 'stopped');
	return $source->query('SELECT error FROM tandem.destinations');
}

my $REPAIR = q{SELECT tandem.repair(job_id) FROM tandem.compare('t', rechecks => 0)};
my $STATE =
  'SELECT state, error, job_id, applied_lsn IS NULL, (SELECT count(*) FROM tandem.jobs)
     FROM tandem.destinations';
my $ROUTE = <<'SQL';
SELECT tandem.alter_node('t', external_id => '1', node_group => 'moved'),
  tandem.route_by_column('moved', '{account}', 'tenant');
SQL

{
	my ($source, $target) = new_pair($OTHERS);

	$source->query(
		q{SELECT tandem.copy('t', if_exists => 'append');
		  SELECT tandem.purge('0'); INSERT INTO note VALUES (2, 2)}
	);
	$source->fails($REPAIR, '2BP01', $SHARED,
		'a table that a copy has appended to is not repaired');
	$source->fails($REPAIR =~ s/repair/repair_script/r, '2BP01', $SHARED, '... nor by a script');
	is(ids($target) . ids($target, 'note'), '{1,2,101,102}{1}', '... and nothing has changed');
	$target->query('INSERT INTO note VALUES (3, 3)');
	$source->query($REPAIR =~ s/rechecks/exclude => '{account}', rechecks/r);
	is(ids($target, 'note'), '{1,2}', 'one that was empty is');

	$source->add_node(alias => $target);
	$source->fails($REPAIR =~ s/'t'/'alias'/r,
		'2BP01', $SHARED, 'a shared table is so under another node name');
	$source->query(q{SELECT tandem.drop_node('t')});
	$source->add_node(t => $target);
	$source->fails($REPAIR, '2BP01', $SHARED,
		'... and when its node has been dropped and added again');

	$_->query('ALTER TABLE account RENAME TO client') for $source, $target;
	$source->fails($REPAIR, '2BP01', $SHARED, 'a shared table stays so when it is renamed');
	$source->query(q{SELECT tandem.copy('t', if_exists => 'truncate')});
	$target->query('INSERT INTO client VALUES (103, 9)');
	$source->query($REPAIR);
	is(ids($target, 'client'), '{1,2}', '... until a copy has replaced its rows');
}

{
	my ($source, $target) = new_pair('');
	my $other = new_database($cluster, 'other');
	my $blocker = block_inserts($target, 'note', 'true');
	my $job =
	  start_copy($source->add_node($target->name => $target)->add_node(other => $other), $target);

	$other->query($TABLES . $OTHERS);
	wait_until_blocked($target);
	$source->wait_for(q{SELECT state FROM tandem.job_tables WHERE table_name = 'public.account'},
		'done');
	$source->query("SELECT tandem.cancel($job)");
	unblock($blocker);
	$source->query(q{SELECT tandem.copy('}
		  . $target->name
		  . q{', '{account}', 'other', if_exists => 'append')});
	$source->fails("SELECT tandem.resume($job)",
		'2BP01', $SHARED, 'a copy is not resumed over rows that were appended meanwhile');
	is(ids($target), '{1,2,101,102}', '... which stay');
}

{
	my ($source, $target) = new_pair($OTHERS);

	$source->query($ROUTE
		  . q{SELECT tandem.create_stream('s', full_identity => true);
		      SELECT tandem.add_destination('s', 't', if_exists => 'append')}
	);
	catch_up($source);

	my $before = $source->query($STATE);

	$source->fails("SELECT tandem.$_", '2BP01', $SHARED, "$_ is refused")
	  for q{resync('s', 't')}, q{resync('s', 't', '{account}')};
	is($source->query($STATE), $before, '... and leaves the destination as it was');
	$source->fails($REPAIR, '2BP01', $SHARED, 'so is a repair of the destination');
	$source->query(
		q{SELECT tandem.resync('s', 't', '{note}');
		  INSERT INTO account VALUES (3, 1); DELETE FROM account WHERE id = 2}
	);
	catch_up($source);
	is(ids($target), '{1,3,101,102}', 'another table can be resynced, and changes still arrive');

	$source->query('TRUNCATE account, note');
	like(
		wait_for_error($source),
		qr/also holds rows that are not.*skip_change/,
		'a TRUNCATE stops the destination');
	$target->query('DELETE FROM account WHERE tenant = 1');
	$source->query(<<'SQL');
SELECT tandem.on_error('s', action => 'skip_change', sqlstate => '2BP01');
SELECT tandem.resume_stream('s');
INSERT INTO account VALUES (4, 1), (5, 2)
SQL
	catch_up($source);
	is(ids($target) . ids($target, 'note'),
		'{4,101,102}', '... and its hint leads on, with the other table emptied');
	$source->fails(q{SELECT tandem.replay_exceptions('s', 't')},
		'2BP01', $SHARED, 'the skipped TRUNCATE is not replayed');

	$source->query(q{SELECT tandem.route_by_filter('moved', '{account}', 'tenant = 2')});
	like(wait_for_error($source), $SHARED, 'a new router does not have the table resynced');
	is(ids($target), '{4,101,102}', '... and the rows stay');
	$source->query(
		q{SELECT tandem.alter_stream('s', drop_tables => '{account}');
		  SELECT tandem.resume_stream('s'); INSERT INTO note VALUES (7, 7)}
	);
	catch_up($source);
	is(ids($target, 'note'), '{7}', '... and the stream goes on without that table');
	$source->query(q{SELECT tandem.drop_stream('s')});
}

{
	my ($source, $target) = new_pair($OURS . $OTHERS . 'INSERT INTO note VALUES (2, 101);');

	$source->query($ROUTE
		  . q{SELECT tandem.route_by_parent('moved', '{note}', 'account', '{account}');
		      SELECT tandem.create_stream('s', full_identity => true)}
	);
	$source->fails(
		"SELECT tandem.add_destination('s', 't', $_)",
		'2BP01',
		qr/cannot stream to table public\.note/,
		"a shared table cannot converge, with $_") for 'copy => false', q{if_exists => 'append'};
	is(leftovers($target) . $source->query('SELECT count(*) FROM tandem.destinations'),
		'0', '... and nothing is left of the attempts');

	$target->query('DELETE FROM note WHERE id = 2');
	$source->query(q{SELECT tandem.add_destination('s', 't', copy => false)});
	$source->fails(
		q{SELECT tandem.resync('s', 't')},
		'2BP01',
		qr/cannot resync table public\.account/,
		'without a copy, rows outside the routers make a table shared');
	$target->query('INSERT INTO note VALUES (3, 1)');
	$source->query(q{SELECT tandem.resync('s', 't', '{note}')});
	is(ids($target) . ids($target, 'note'),
		'{1,2,101,102}{1}', '... and one that has none is resynced');
	$source->query(q{SELECT tandem.drop_stream('s')});
}

{
	my $SETTING = 'CREATE TABLE setting (id int PRIMARY KEY);';
	my ($source, $target) = new_pair(
		"$SETTING INSERT INTO setting VALUES (9);
		 CREATE TABLE archive (LIKE note INCLUDING ALL); INSERT INTO archive VALUES (9, 9)"
	);

	$source->query(q{SELECT tandem.create_stream('s'); SELECT tandem.add_destination('s', 't')});
	$target->query('ALTER TABLE note RENAME account TO owner');

	my $before = $source->query($STATE);

	$source->fails(
		q{SELECT tandem.resync('s', 't')}, '42703',
		qr/account/, 'a resync that preflight refuses');
	is($source->query($STATE), $before, '... leaves the destination as it was');
	$target->query('ALTER TABLE note RENAME owner TO account');

	$source->query("$SETTING INSERT INTO setting VALUES (1)");
	like(
		wait_for_error($source),
		qr/public\.setting .* already has rows/,
		"a new table stops at the target's own of that name");
	$source->fails(
		q{SELECT tandem.resync('s', 't')},
		'55000',
		qr/already has rows/,
		'... which a resync of all tables does not take');
	$source->query(q{SELECT tandem.resync('s', 't', '{setting}')});
	is(ids($target, 'setting'), '{1}', '... unless it is named');

	$source->query(
		q{SELECT tandem.alter_node('t', node_group => 'g'),
		    tandem.map_table('g', 'note', target_table => 'archive')}
	);
	like(
		wait_for_error($source),
		qr/public\.archive .* already has rows/,
		'a new mapping does not take over a table with rows');
	is(ids($target, 'archive'), '{9}', '... which stay');
	$source->query(q{SELECT tandem.drop_stream('s')});
}

{
	my ($source, $target) = new_pair($OTHERS);

	$_->query(<<'SQL') for $source, $target;
CREATE TABLE sale (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE sale_early PARTITION OF sale FOR VALUES FROM (0) TO (10);
CREATE TABLE sale_late PARTITION OF sale DEFAULT
SQL
	$target->query('INSERT INTO sale VALUES (1)');
	$source->query(q{SELECT tandem.copy('t', if_exists => 'append')});
	$target->query('INSERT INTO sale VALUES (11)');
	$source->fails($REPAIR =~ s/rechecks/'{sale_late}', rechecks/r,
		'2BP01', $SHARED, 'a partition that was empty is shared with its table');
	is(ids($target) . ids($target, 'sale'), '{1,2,101,102}{1,11}', '... and its rows stay');
	$_->query('DROP TABLE sale_early') for $source, $target;
	$source->fails($REPAIR =~ s/rechecks/'{sale}', rechecks/r,
		'2BP01', $SHARED, '... also when the one that had rows is gone');
	$source->query(q{SELECT tandem.copy('t', '{sale}', if_exists => 'truncate')});
	$target->query('INSERT INTO sale VALUES (99)');
	$source->query($REPAIR =~ s/rechecks/'{sale}', rechecks/r);
	is($target->query('SELECT count(*) FROM sale WHERE id = 99'),
		0, '... until a copy has replaced all of its partitions');
}

{
	my ($source, $target) = new_pair($OTHERS);

	$source->query($ROUTE . <<'SQL');
SELECT tandem.create_stream('s', '{note}', full_identity => true);
SELECT tandem.add_destination('s', 't');
SELECT tandem.alter_stream('s', add_tables => '{account}')
SQL
	wait_for_error($source);
	$source->fails(q{SELECT tandem.resync('s', 't', '{account}')},
		'2BP01', $SHARED, 'naming a table does not take the rows outside its routers');
	is(ids($target), '{101,102}', '... which stay');
	$source->query(q{SELECT tandem.drop_stream('s')});
}

{
	my ($source, $target) = new_pair($OTHERS);

	$source->query(
		q{SELECT tandem.create_stream('s', max_retained => '1 MB');
		  SELECT tandem.add_destination('s', 't', if_exists => 'append')}
	);
	take_down($target);
	$source->query(
		q{INSERT INTO note VALUES (2, 2);
		  SELECT pg_logical_emit_message(false, 'padding', repeat('x', 3000000))}
	);
	$source->wait_for('SELECT state FROM tandem.destinations', 'needs_resync');
	bring_up($target);
	like(wait_for_error($source), $SHARED,
		'a destination that gave up its WAL does not resync a shared table');
	$source->query(
		q{SELECT tandem.alter_stream('s', drop_tables => '{account}');
		  SELECT tandem.resume_stream('s')}
	);
	catch_up($source);
	is(ids($target) . ids($target, 'note'),
		'{1,2,101,102}{1,2}', '... and goes on once that is taken out');
	$source->query(q{SELECT tandem.drop_stream('s')});
}

done_testing();
