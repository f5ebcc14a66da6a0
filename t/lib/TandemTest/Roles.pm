# Helpers for the tests of roles that are not superusers.  A role's password is "sesame-" followed
# by its name.

package TandemTest::Roles;

use strict;
use warnings;

use Carp                    qw(croak);
use Exporter                qw(import);
use PostgreSQL::Test::Utils qw(slurp_file system_or_bail);

our @EXPORT_OK = qw(manual_grants create_roles admit as_role set_hba make_certificate);

# Returns the statements of the SQL block in docs/nodes.md that starts with this comment.
sub manual_grants
{
	my ($comment) = @_;
	my ($block) = slurp_file('docs/nodes.md') =~ /^```sql\n-- \Q$comment\E\n(.*?)^```/ms
	  or croak "the manual has no \"$comment\"";

	return $block =~ /^([^;\n]+);/mg;
}

# Creates roles with passwords.  Before 14, those would by default be stored as MD5.
sub create_roles
{
	my ($database, @roles) = @_;

	return $database->query(
		join '',
		q{SET password_encryption = 'scram-sha-256';},
		map { "CREATE ROLE $_ LOGIN PASSWORD 'sesame-$_';" } @roles);
}

# Gives roles the grants that the manual lists for using the extension.
sub admit
{
	my ($host, @roles) = @_;
	my $roles = join ', ', @roles;

	return $host->query(join '',
		map { s/\bmover\b/$roles/r . ';' } manual_grants('In the database with the extension'));
}

# Returns the database as that role connects to it.
sub as_role
{
	my ($role, $database) = @_;

	return $database->with(user => $role, password => "sesame-$role");
}

# Replaces pg_hba.conf and restarts the cluster.  Socket connections that match none of these
# lines are trusted.
sub set_hba
{
	my ($cluster, @lines) = @_;

	unlink $cluster->data_dir . '/pg_hba.conf';
	$cluster->append_conf('pg_hba.conf', join "\n", @lines, 'local all all trust');
	return $cluster->restart;
}

# Writes $path.key and a self-signed $path.crt.
sub make_certificate
{
	my ($path, $name) = @_;

	system_or_bail(
		qw(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2),
		'-subj', "/CN=$name", '-keyout', "$path.key", '-out', "$path.crt");
	chmod 0600, "$path.key";
	return;
}

1;
