# Test that the schemas of t/cases get from PostgreSQL 12 or 13 to a newer version, by a copy, a
# repair and a stream.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Compare qw(verdict repair);
use TandemTest::Peer    qw(skip_without_old_peer new_peer);
use TandemTest::Streams qw(new_host leftovers);
use Test::More;

skip_without_old_peer();

# Runs the scripts of one kind, without what came with 14: infinite numerics, and multiranges.
sub run_scripts
{
	my ($database, $kind) = @_;
	my $omits_long_keys =
	  $database->query(q{SELECT current_setting('server_version_num')::int < 120010}) eq 't';

	for my $name (case_names($kind))
	{
		my $sql = slurp_file(join q{.}, "t/cases/$name", $kind // (), 'sql');

		$sql =~ s/\(\d, \K'(-?)Infinity'/${1}1e1000/g if $name eq 'exact_numbers';
		$sql =~ s/int4multirange/text/;
		$sql =~ s/mr = mr \K[+]/||/;

		# These releases do not say which row was updated if its key is stored out of line.
		$sql =~ s/^UPDATE long_key .*;$//mg if $omits_long_keys;
		$database->query($sql);
	}
	return $database;
}

my $new = new_cluster('new');
my $source = run_scripts(new_database(new_peer('old'), 'source'));
my ($copied, $moved) = map { new_database($new, $_) } qw(copied moved);
my $host = new_host($new, 'host');
my $from = q{source => 'old'};

$host->add_node(old => $source)->add_node(copied => $copied)->add_node(moved => $moved);

is($host->query("SELECT * FROM tandem.preflight('copied', $from) WHERE level = 'error'"),
	'', 'preflight finds no error');
$host->query("SELECT tandem.copy('copied', $from)");
same_data($source, $copied, name => 'a copy brings the rows');
is($host->query("SELECT * FROM tandem.compare_schema('copied', $from)"), '', '... and the objects');

my @drift = map { "t/cases/$_.drift.sql" } case_names('drift');
my @planted = (0, 0, 0);

for my $file (@drift)
{
	my @counts = slurp_file($file) =~ /\A.*missing=(\d+) extra=(\d+) changed=(\d+)/;

	$planted[$_] += $counts[$_] for 0 .. 2;
}
$copied->run_files(@drift);
is(verdict($host, 'copied', $from), join('|', 'f', @planted, 0), 'a compare counts the drift');
is(repair($host), join('|', @planted), 'a repair changes those rows');
same_data($source, $copied, rows_only => 1, name => '... and makes them equal');

$host->query(
	"SELECT tandem.create_stream('up', $from, full_identity => true);
	 SELECT tandem.add_destination('up', 'moved')"
);
run_scripts($source, 'changes');
$host->query(q{SELECT tandem.cutover('up', 'moved'); SELECT tandem.drop_stream('up')});
same_data($source, $moved, name => 'a stream and its cutover bring the changes');
$host->query(q{SELECT tandem.unfence('old')});
is(leftovers($source), '', '... and leave no slot or publication');

done_testing();
