# Test streams to a table that the target has already, and whose columns are not generated as the
# source's are.  A column that the stream does not send must never go stale.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store);
use TandemTest::Streams qw(new_host is_in_sync leftovers wait_for_state);

my $PLAIN = 'CREATE TABLE item (id int PRIMARY KEY, n int, twice int)';
my $ADD = q{SELECT tandem.add_destination('s', '%s', %s)};
my $REFUSAL = qr/column "?twice"? of table public\.\w+ is generated on the source but not on/;
my $WRITES = 'UPDATE item SET n = n + 1; INSERT INTO item SELECT max(id) + 1, 7 FROM item';

my $cluster = routing_cluster();
my $has_virtual = $cluster->pg_version->major >= 18;

# From version 18, a stored column is sent, and only a virtual one is not.
my $unsent = $has_virtual ? 'VIRTUAL' : 'STORED';

sub generated
{
	my ($expression, $kind) = @_;

	return $PLAIN =~ s/\)$/ GENERATED ALWAYS AS ($expression) $kind);/r;
}

sub new_node
{
	my ($source, $name, $sql) = @_;
	my $node = new_store($source, $name, 1, $name);

	$node->query($sql);
	return $node;
}

sub findings
{
	my ($source, $name, $options) = @_;

	return $source->query(
		qq{SELECT level, problem FROM tandem.preflight('$name', $options) WHERE problem ~ 'twice'});
}

my $source =
  new_host($cluster, 'shop', generated('n * 2', $unsent) . 'INSERT INTO item VALUES (1, 1)');
my $target = new_node($source, 'plain', $PLAIN);

like(findings($source, 'plain', q{purpose => 'stream'}),
	qr/^error\|$REFUSAL/m, 'preflight names a column that would go stale');
unlike(findings($source, 'plain', $_), qr/^error/m, "... but not with $_")
  for q{purpose => 'copy'}, q{purpose => 'stream', if_exists => 'replace'};

$source->query(q{SELECT tandem.create_stream('s')});
$source->fails(sprintf($ADD, 'plain', $_), '55000', $REFUSAL, "a destination with $_ is refused")
  for 'copy => true', 'copy => false', q{if_exists => 'truncate'};
is( $target->query('TABLE item') . leftovers($target) . $source->query('TABLE tandem.destinations'),
	'',
	'... before anything is written');

my ($definition) =
  $source->attempt(sprintf $ADD, 'plain', 'copy => true')->{err} =~ /add it again as (.*?)\. /;
my $CURE = "ALTER TABLE %s DROP twice, ADD twice $definition";

$target->query(sprintf $CURE, 'item');
is($source->attempt(sprintf $ADD, 'plain', 'copy => true')->{sqlstate}, '', 'the hint works');

my $replaced = new_node($source, 'replaced', $PLAIN);

$source->query(sprintf $ADD, 'replaced', q{if_exists => 'replace'});
$source->query($WRITES);
is_in_sync($source, $source, $target, '... and the column follows');
is_in_sync($source, $source, $replaced, q{... as it does after if_exists => 'replace'});
$source->query(q{SELECT tandem.drop_destination('s', 'replaced')});

$target->query($PLAIN =~ s/item/later/r);
$source->query(
	'BEGIN; CREATE TABLE later (LIKE item INCLUDING ALL); INSERT INTO later VALUES (1, 1); COMMIT');
wait_for_state($source, $target, 'stopped');
like($source->query('SELECT error FROM tandem.destinations'),
	$REFUSAL, 'a table that joins later is refused too');
is($target->query('TABLE later'), '', '... and gets no rows');
$target->query(sprintf $CURE, 'later');
$source->query(q{SELECT tandem.resume_stream('s'); UPDATE later SET n = 4});
is_in_sync($source, $source, $target, '... until the column is generated');

new_node($source, 'thrice', generated('n * 3', 'STORED'));
like(
	findings($source, 'thrice', q{purpose => 'stream'}),
	qr/\Awarning\|.* as \(n \* 2\) on the source but as \(n \* 3\) on node "thrice"\z/,
	'another expression gets a warning');
is(findings($source, 'thrice', q{purpose => 'stream', if_exists => 'replace'}),
	'', '... unless it is replaced');
$source->query(q{SELECT tandem.drop_stream('s')});

$source = new_host($cluster, 'ordinary', $PLAIN);
new_node($source, 'computing', generated('n * 2', 'STORED') =~ s/twice int/twice bigint/r);
like(
	findings($source, 'computing', q{purpose => 'stream'}),
	qr/\Awarning\|.*is left out: node "computing" generates it\z/,
	'a column that only the target generates gets a warning, whatever its type');

SKIP:
{
	skip 'stored columns are sent from version 18', 2 if !$has_virtual;

	$source =
	  new_host($cluster, 'stored', generated('n * 2', 'STORED') . 'INSERT INTO item VALUES (1, 1)');
	$target = new_node($source, 'whole', $PLAIN);
	new_node($source, 'routed', $PLAIN);
	$source->query(
		q{SELECT tandem.alter_node('whole', node_group => 'everything');
		  SELECT tandem.route_by_column('routed', '{item}', 'id'); SELECT tandem.create_stream('s')}
	);
	$source->query(sprintf $ADD, 'whole', 'copy => true');
	$source->query($WRITES);
	is_in_sync($source, $source, $target, 'a plain column gets the values of a stored one');
	$source->fails(
		sprintf($ADD, 'routed', 'copy => true'),
		'55000',
		qr/$REFUSAL.*routed or mapped/,
		'... unless its table is routed');
}

done_testing();
