# Forgetting an unfinished copy, or its target, clears that target.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Jobs      qw(new_target copy_to last_job);
use TandemTest::Lifecycle qw(new_host leftovers);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical');
my $source  = new_host($cluster, 'source', <<'SQL');
CREATE TABLE items AS SELECT 1 AS id;
CREATE UNLOGGED TABLE others AS SELECT 1 AS id;
CREATE TABLE streamed (id int PRIMARY KEY);
SQL
my $purge = q{SELECT tandem.purge('0')};

# Returns a target on which a copy of these tables has failed.
sub failed_copy
{
	my ($name, $tables) = @_;
	my $target = new_target($source, $cluster, $name, 'CREATE TABLE items (id int CHECK (id < 0)); CREATE UNLOGGED TABLE others (id int)');

	$source->attempt("SELECT tandem.copy('$name', '$tables')");
	leftovers($target) eq 'tandem_meta' or BAIL_OUT('the copy has left nothing');
	return $target;
}

my $target = failed_copy('purged', '{items, others}');
$source->query('SELECT tandem.purge()');
is(leftovers($target), 'tandem_meta', 'a job that is not purged keeps its markers');
is_deeply([ @{ $source->attempt($purge) }{qw(out err)} ], [ 1, '' ], 'purge forgets it without a word');
is(leftovers($target), '', '... and clears its target');

$target = failed_copy('dropped', '{items}');
$source->query(q{SELECT tandem.drop_node('dropped')});
is(leftovers($target),              '', 'so does drop_node');
is($source->attempt($purge)->{err}, '', '... after which purge does not look for the node');

$target = failed_copy('guarded', '{items, streamed}');
like($source->attempt($purge)->{err}, qr/WARNING: .*tandem_meta\.copy_\w+ is left on node "guarded".*public\.streamed/s,
	'markers stay while a table of the job\'s is unfinished');
$source->fails(q{SELECT tandem.copy('guarded', '{streamed}')}, '55000', qr/has not finished it/, '... so that a new copy still refuses it');

$target = failed_copy('emptied', '{items, streamed}');
$target->query('DROP TABLE streamed');
$source->query($purge);
is(leftovers($target), '', '... and go once that is dropped');

$target = failed_copy('closed', '{items}');
my $job = last_job($source);
$source->query('ALTER DATABASE closed ALLOW_CONNECTIONS off');
my $said = $source->attempt(q{SELECT tandem.drop_node('closed')});
is($source->query(q{SELECT count(*) FROM tandem.nodes WHERE name = 'closed'}), 0, 'a node that cannot be reached is dropped all the same');
like($said->{err}, qr/WARNING: .*jobs \{$job\} may have left tables .* node "closed"/, '... with a warning');

$target = new_target($source, $cluster, 'shared');
$source->query(q{SELECT tandem.create_stream('s', tables => '{streamed}'); SELECT tandem.add_destination('s', 'shared')});
copy_to($source, $target, q{'{items}'});
is(leftovers($target), 'tandem_meta', 'a job leaves the schema to a stream');
$source->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($target), '', '... which drops it');
unlike(slurp_file($cluster->logfile), qr/cannot drop schema/, '... and neither logs an error');

done_testing();
