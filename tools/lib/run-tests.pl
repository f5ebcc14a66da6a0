# Runs the named pg_regress tests and TAP files, explains each failure, and
# prints the totals.  tools/test prepares the directory and the environment.
#
# A pg_regress file counts as one test, as does each TAP assertion.  A TAP file
# that dies adds one failure, as does a log that shows a crash or a sanitizer's
# report.  A file that is skipped whole adds one skip.

use strict;
use warnings;

use Cwd        qw(getcwd);
use File::Path qw(make_path);
use IPC::Run   qw(run start);
use List::Util qw(first max min);
use TAP::Harness;

my $LOG_LINES = 25;
my $DIFF_LINES = 200;
my $LOG_DIR = 'log';
my $REGRESS_DATA = 'regress_data';
my $REGRESS_LOG = "$LOG_DIR/regress.log";
my $REGRESS_OUTPUT = 'regress.out';

# What UBSan, AddressSanitizer, a failed assertion and a crashed process leave in a server's log.
my $CRASH = qr/: runtime error: |ERROR: AddressSanitizer|^TRAP: |by signal (?:4|6|7|8|11):/;

my %total = (passed => 0, failed => 0, skipped => 0);

sub lines_of
{
	my ($path) = @_;

	open my $file, '<', $path or return;
	my @lines = <$file>;
	close $file;
	return @lines;
}

# Prints some lines of a result file, under the path at which the file will be kept.
sub show_lines
{
	my ($path, $part, @lines) = @_;

	return if !@lines;
	print "\n--- $ENV{TANDEM_RESULTS}/$path ($part)\n";
	print map { s/^(.{300}).+/$1.../r } @lines;
	return;
}

sub show_log_end
{
	my ($path) = @_;
	my @lines = lines_of($path);

	show_lines($path, 'end', @lines[ max(0, @lines - $LOG_LINES) .. $#lines ]);
	return;
}

sub start_regress_server
{
	my $options = "-F -h '' -k $ENV{TMPDIR} -p 5432";

	return run([ 'cp', '-a', $ENV{TANDEM_TEMPLATE}, $REGRESS_DATA ])
	  && run([ 'pg_ctl', '-s', '-w', '-D', $REGRESS_DATA, '-l', $REGRESS_LOG,
			'-o', $options, 'start' ]);
}

# Starts the pg_regress tests on a server of their own.  Returns nothing if that does not start.
sub start_regress
{
	my (@names) = @_;

	return if !start_regress_server();
	return start([
			$ENV{PG_REGRESS}, '--bindir=',
			"--host=$ENV{TMPDIR}", '--port=5432',
			'--user=postgres', '--dbname=contrib_regression',
			@names
		],
		'>&',
		$REGRESS_OUTPUT);
}

# Waits for the pg_regress tests, and shows the differences if any has failed.
sub finish_regress
{
	my ($running, @names) = @_;

	if ($running)
	{
		$running->finish;
		run([ 'pg_ctl', '-s', '-w', '-D', $REGRESS_DATA, '-m', 'immediate', 'stop' ]);
	}

	my $said = join '', lines_of($REGRESS_OUTPUT);
	my $failed = 0;
	for my $name (@names)
	{
		# The second form is that of PostgreSQL 16 and later.
		my $ok = $said =~ /^test \Q$name\E +\.\.\. ok /m || $said =~ /^ok \d+ +- \Q$name\E /m;

		print "sql/$name.sql .. ", $ok ? 'ok' : 'FAILED', "\n";
		$failed++ if !$ok;
	}
	$total{passed} += @names - $failed;
	$total{failed} += $failed;
	return if !$failed;

	my @diffs = lines_of('regression.diffs');
	print $said if !@diffs;
	show_lines('regression.diffs', 'start', @diffs[ 0 .. min($#diffs, $DIFF_LINES - 1) ]);
	show_log_end($REGRESS_LOG);
	return;
}

# Returns "stream/restart" for t/stream/restart.pl.
sub test_name
{
	my ($path) = @_;

	return $path =~ s{^t/|\.pl$}{}gr;
}

# Returns the command that runs a TAP file.  PostgreSQL's modules name logs and
# data directories after the file alone, so each file gets its own directories.
sub tap_command
{
	my (undef, $path) = @_;
	my $home = getcwd() . '/run/' . test_name($path);
	my $logs = getcwd() . "/$LOG_DIR/" . test_name($path);

	make_path("$home/tmp_check", $logs);
	symlink $logs, "$home/tmp_check/log";
	return [ 'env', "TESTDIR=$home", "TESTDATADIR=$home/tmp_check", "TESTLOGDIR=$logs", $^X,
		$path ];
}

# Adds a file's results to the totals, and shows the end of its logs if it failed.
sub count_tap_file
{
	my ($path, $parser) = @_;
	my $broke = $parser->parse_errors || ($parser->wait && !$parser->failed);

	$total{passed}  += $parser->passed - $parser->skipped;
	$total{failed}  += $parser->failed +  ($broke            ? 1 : 0);
	$total{skipped} += $parser->skipped + ($parser->skip_all ? 1 : 0);
	if ($broke || $parser->failed)
	{
		my $logs = "$LOG_DIR/" . test_name($path);

		show_log_end($_) for glob "$logs/regress_log_* $logs/*.log";
	}
	return;
}

sub run_tap
{
	my (@paths) = @_;
	my (%parsers, %skips);
	my $harness =
	  TAP::Harness->new({ jobs => $ENV{JOBS}, timer => 1, failures => 1, exec => \&tap_command });

	$harness->callback(
		made_parser => sub {
			my ($parser, $test) = @_;
			my $path = $test->[0];

			$parsers{$path} = $parser;
			$parser->callback(
				test => sub {
					my ($result) = @_;

					$skips{ "$path: skipped: " . $result->explanation } = 1 if $result->has_skip;
				});
		});

	# A file that bails out makes the harness die.
	my $finished = eval { $harness->runtests(@paths); 1 };
	print $@ if !$finished;

	count_tap_file($_, $parsers{$_}) for grep { $parsers{$_} } @paths;
	$total{failed}++ if !$finished && !$total{failed};
	print "$_\n" for sort keys %skips;
	return;
}

# Counts a failure for each log that shows a crash.  A worker that crashes is replaced, so its
# test may have passed all the same.
sub check_logs
{
	for my $path (glob "$LOG_DIR/*.log $LOG_DIR/*/*/*.log")
	{
		my @lines = lines_of($path);
		my $start = first { $lines[$_] =~ $CRASH } 0 .. $#lines;

		next if !defined $start;
		show_lines($path, 'first crash', @lines[ $start .. min($#lines, $start + $LOG_LINES) ]);
		$total{failed}++;
	}
	return;
}

STDOUT->autoflush(1);
make_path($LOG_DIR);

my @regress = grep { !/\.pl$/ } @ARGV;
my @tap = grep { /\.pl$/ } @ARGV;

# The pg_regress tests run beside the TAP files.
my $running = @regress ? start_regress(@regress) : undef;
run_tap(@tap) if @tap;
finish_regress($running, @regress) if @regress;
check_logs();

print "\n$total{passed} passed, $total{failed} failed",
  $total{skipped} ? ", $total{skipped} skipped" : '', "\n";
exit($total{failed} ? 1 : 0);
