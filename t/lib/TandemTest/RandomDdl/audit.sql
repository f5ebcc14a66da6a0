-- Gives every table that is created in the schema public a trigger, which notes in audit.arrival
-- each row that has a secret or is another node's.

CREATE SCHEMA audit;
CREATE TABLE audit.arrival (name text, content text);

CREATE FUNCTION audit.check_row() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
	INSERT INTO audit.arrival SELECT TG_TABLE_NAME, left(NEW::text, 300)
	WHERE NEW::text ~ 'SECRE[T]|ELSEWHER[E]';
	RETURN NEW;
END $$;

CREATE FUNCTION audit.watch_tables() RETURNS event_trigger LANGUAGE plpgsql AS $$
DECLARE
	name regclass;
BEGIN
	FOR name IN SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands()
		JOIN pg_class ON oid = objid WHERE schema_name = 'public' AND relkind = 'r'
	LOOP
		EXECUTE format('CREATE TRIGGER audit BEFORE INSERT OR UPDATE ON %1$s FOR EACH ROW'
			' EXECUTE FUNCTION audit.check_row(); ALTER TABLE %1$s ENABLE ALWAYS TRIGGER audit',
			name);
	END LOOP;
END $$;

CREATE EVENT TRIGGER audit ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
	EXECUTE FUNCTION audit.watch_tables();
ALTER EVENT TRIGGER audit ENABLE ALWAYS;
