# Helpers for the tests that apply changes in both batch modes.  The stream "s" has two
# destinations, which are named after their modes: "set" and "row".

package TandemTest::BatchModes;

use strict;
use warnings;

use Exporter qw(import);
use TandemTest;
use TandemTest::Jobs qw(new_target);
use Test::More;

our @EXPORT_OK = qw(new_stream add_targets on_each each_is write_backlog wait_for_state);

# Creates the stream of a database and its two destinations, and returns those.  $options is the
# rest of create_stream's arguments.  The targets are made on $cluster, or on the source's.
sub add_targets
{
	my ($source, $options, $cluster) = @_;
	my @targets = map { new_target($source, $cluster // $source->cluster, $_) } qw(set row);

	$source->query(
		"SELECT tandem.create_stream('s', full_identity => true" . ($options // '') . ')');
	$source->query(
		"SELECT tandem.add_destination('s', '$_', workers => 1),
		   tandem.set_batching('s', '$_', mode => '$_')"
	) for qw(set row);
	return @targets;
}

# Does the same for a new source in which $sql has run.  Returns the source and the targets.
sub new_stream
{
	my ($sql, $options) = @_;
	my $source =
	  new_database(new_cluster('main', wal_level => 'logical', max_worker_processes => 16),
		'source');

	$source->query("CREATE EXTENSION pg_tandem; $sql");
	return ($source, add_targets($source, $options));
}

sub on_each
{
	my ($targets, $sql) = @_;

	$_->query($sql) for @$targets;
	return;
}

# Tests that a query returns the expected rows on every target.
sub each_is
{
	my ($targets, $sql, $expected, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is_deeply({ map { $_->name => $_->query($sql) } @$targets },
		{ map { $_->name => $expected } @$targets }, $name);
}

# Runs SQL while the stream is paused, so that its changes arrive in as few batches as possible.
sub write_backlog
{
	my ($source, $sql) = @_;

	return $source->query(
		"SELECT tandem.pause_stream('s');\n$sql;\nSELECT tandem.resume_stream('s')");
}

# Waits until all destinations are in a state, and returns their errors.
sub wait_for_state
{
	my ($source, $state) = @_;

	$source->wait_for("SELECT bool_and(state = '$state') FROM tandem.destinations");
	return split /\n/, $source->query('SELECT error FROM tandem.destinations');
}

1;
