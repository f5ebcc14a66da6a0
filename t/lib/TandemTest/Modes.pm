# A stream "s" with a destination for each batch mode, named for it.

package TandemTest::Modes;

use strict;
use warnings;

use Exporter qw(import);
use TandemTest;
use TandemTest::Jobs qw(new_target);
use Test::More;

our @EXPORT_OK = qw(new_stream follow on_each each_is backlog await_state);

# Makes the stream of a database, and returns its targets.  $options is the rest of create_stream's arguments.
sub follow
{
	my ($source, $options, $cluster) = @_;
	my @targets = map { new_target($source, $cluster // $source->cluster, $_) } qw(set row);

	$source->query("SELECT tandem.create_stream('s', full_identity => true" . ($options // '') . ')');
	$source->query("SELECT tandem.add_destination('s', '$_', workers => 1), tandem.set_batching('s', '$_', mode => '$_')") for qw(set row);
	return @targets;
}

sub new_stream
{
	my ($sql, $options) = @_;
	my $source = new_database(new_cluster('main', wal_level => 'logical', max_worker_processes => 16), 'source');

	$source->query("CREATE EXTENSION pg_tandem; $sql");
	return ($source, follow($source, $options));
}

sub on_each
{
	my ($targets, $sql) = @_;

	$_->query($sql) for @$targets;
	return;
}

# A test: a query gives the same expected rows on all targets.
sub each_is
{
	my ($targets, $sql, $expected, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is_deeply({ map { $_->name => $_->query($sql) } @$targets }, { map { $_->name => $expected } @$targets }, $name);
}

# Runs SQL while the stream is paused, so that it arrives in as few batches as can be.
sub backlog
{
	my ($source, $sql) = @_;

	return $source->query("SELECT tandem.pause_stream('s');\n$sql;\nSELECT tandem.resume_stream('s')");
}

# Waits until all destinations are in a state, and returns their errors.
sub await_state
{
	my ($source, $state) = @_;

	$source->wait_for("SELECT bool_and(state = '$state') FROM tandem.destinations");
	return split /\n/, $source->query('SELECT error FROM tandem.destinations');
}

1;
