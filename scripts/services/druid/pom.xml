<!-- Resolves the jars of one Druid release, at the versions that release was built with. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId>
  <artifactId>druid-jars</artifactId>
  <version>1</version>
  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.apache.druid</groupId>
        <artifactId>druid</artifactId>
        <version>${druid.version}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>
  <dependencies>
    <dependency>
      <groupId>org.apache.druid</groupId>
      <artifactId>${druid.artifact}</artifactId>
      <version>${druid.version}</version>
      <exclusions>
        <!-- Host metrics only, and not on Maven Central. -->
        <exclusion><groupId>org.hyperic</groupId><artifactId>*</artifactId></exclusion>
        <!-- Needed only so that its classes load; one version serves every release (see jars.txt). -->
        <exclusion><groupId>org.apache.druid</groupId><artifactId>druid-indexing-hadoop</artifactId></exclusion>
      </exclusions>
    </dependency>
  </dependencies>
</project>
