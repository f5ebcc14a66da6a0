# Measure the memory of server processes.

package TandemTest::Memory;

use strict;
use warnings;

use Exporter                qw(import);
use List::Util              qw(max);
use PostgreSQL::Test::Utils qw(slurp_file);

our @EXPORT_OK = qw(memory_is_unmeasurable private_memory);

# The servers of a test that uses this module must run with malloc's default settings.
delete $ENV{GLIBC_TUNABLES};

# Returns the reason to skip a test of memory use, or nothing.
sub memory_is_unmeasurable
{
	return 'AddressSanitizer holds on to freed memory' if $ENV{TANDEM_ASAN};
	return 'there is no /proc to tell the memory of a process' if !-r '/proc/self/status';
	return;
}

# Returns the largest private memory (RssAnon) among these processes, in kB.  Processes that have
# exited are left out, and the result is undef if all have.
sub private_memory
{
	my @pids = @_;
	my @statuses = map {
		eval { slurp_file("/proc/$_/status") } // ''
	} @pids;

	return max map { /^RssAnon:\s*(\d+)/m } @statuses;
}

1;
