{%- let view = self.0 -%}
<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="crashlab" time="{{ "{:.3}"|format(view.campaign.wall_seconds()) }}">
{%- for part in view.campaign.parts %}
{%- let failures = view.failures_of(part) %}
{%- let errors = self::errors(failures) %}
  <testsuite name="{{ part.scenario }}" tests="{{ failures.len().max(1) }}" failures="{{ failures.len() - errors }}" errors="{{ errors }}" skipped="{% if part.summary.seeds == 0 %}1{% else %}0{% endif %}" time="{{ part.summary.cpu_micros / 1_000_000 }}">
    <properties>
      <property name="build" value="{{ view.campaign.build.commit }}"/>
      <property name="start" value="{{ view.campaign.terms.start }}"/>
      <property name="seeds" value="{{ part.summary.seeds }}"/>
    </properties>
    {%- for failure in failures %}
    <testcase classname="{{ part.scenario }}" name="{{ failure.invariant }} in {{ failure.id }}">
      <{{ self::junit_element(failure) }} type="{{ failure.invariant }}" message="{{ failure.message }}">{{ failure.text(false) }}</{{ self::junit_element(failure) }}>
    </testcase>
    {%- else %}
    <testcase classname="{{ part.scenario }}" name="every invariant holds">
      {%- if part.summary.seeds == 0 %}<skipped/>{% endif -%}
    </testcase>
    {%- endfor %}
  </testsuite>
{%- endfor %}
{%- for caveat in view.caveats() %}
  <testsuite name="campaign" tests="1" failures="0" errors="1">
    <testcase classname="campaign" name="every shard finishes"><error message="{{ caveat }}"/></testcase>
  </testsuite>
{%- endfor %}
</testsuites>

