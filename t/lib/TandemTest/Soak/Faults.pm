# The faults of the soak test.  Every server is up again when one of these functions returns.

package TandemTest::Soak::Faults;

use strict;
use warnings;

use Exporter qw(import);
use Test::More;
use Time::HiRes qw(sleep);

use TandemTest              qw(wait_until);
use TandemTest::Soak::Load  qw(restart_load);
use TandemTest::Soak::Setup qw(cluster_names server pick one_of next_in_turn count);

our @EXPORT_OK = qw(inject_fault);

# Returns the pids of some of the extension's processes in a cluster: workers on the host, and
# backends and WAL senders elsewhere.
sub victims
{
	my ($name, $most) = @_;
	my $salt = pick(1000);

	return split /\n/, server($name)->query(<<"SQL");
SELECT pid FROM pg_stat_activity
  WHERE backend_type LIKE 'pg\\_tandem%' OR application_name LIKE 'pg\\_tandem%'
 ORDER BY md5(pid || ' $salt') LIMIT $most
SQL
}

sub terminate
{
	my ($name) = @_;
	my @pids = victims($name, one_of(1, 2, 100));

	server($name)
	  ->query('SELECT pg_terminate_backend(pid, 120000) FROM unnest(ARRAY['
		  . join(', ', @pids)
		  . ']::int[]) pid');
	return scalar @pids;
}

# Kills one process.  The postmaster then terminates all the others, and recovers.
sub sigkill
{
	my ($name) = @_;
	my ($pid) = victims($name, 1);

	return 0 if !$pid || !kill 'KILL', $pid;
	wait_until("process $pid to be gone", sub { !kill 0, $pid });
	server($name)->wait_for('SELECT true');
	return 1;
}

sub stop_and_start
{
	my ($name, $mode) = @_;
	my $cluster = server($name)->cluster;

	$cluster->stop($mode);
	sleep one_of(0, 0, 0.3, 1.5);
	$cluster->start;
	return 1;
}

my %WAYS = (
	terminate => \&terminate,
	SIGKILL => \&sigkill,
	crash => sub { stop_and_start(@_, 'immediate') },
	restart => sub { stop_and_start(@_, 'fast') });
my %FAULTS;
for my $way (keys %WAYS)
{
	$FAULTS{"$way $_"} = [ $way, $_ ] for cluster_names();
}

# Injects the next fault.  One that finds no process to terminate is not counted.
sub inject_fault
{
	my $fault = next_in_turn(\%FAULTS);
	my ($way, $name) = @{ $FAULTS{$fault} };

	note("injecting: $fault");
	count(faults => $fault) if $WAYS{$way}->($name);
	restart_load() if $name eq 'source' && $way ne 'terminate';
	return;
}

1;
