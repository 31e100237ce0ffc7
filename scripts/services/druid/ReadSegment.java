import java.io.File;
import org.apache.druid.jackson.DefaultObjectMapper;
import org.apache.druid.segment.IndexIO;
import org.apache.druid.segment.QueryableIndex;
import org.apache.druid.segment.column.ColumnConfig;
import org.apache.druid.segment.SimpleAscendingOffset;
import org.apache.druid.utils.CompressionUtils;

/** Opens zipped segments with Druid's own reader and prints each row as a JSON array, `__time` first. */
public class ReadSegment {
  public static void main(String[] zips) throws Exception {
    var json = new DefaultObjectMapper();
    for (String zip : zips) {
      File folder = new File(zip + ".unzipped");
      folder.mkdir();
      CompressionUtils.unzip(new File(zip), folder);
      try (QueryableIndex index = new IndexIO(json, ColumnConfig.DEFAULT).loadIndex(folder)) {
        var names = new java.util.ArrayList<>(java.util.List.of("__time"));
        index.getAvailableDimensions().forEach(names::add);
        var offset = new SimpleAscendingOffset(index.getNumRows());
        var columns = names.stream().map(name -> index.getColumnHolder(name).getColumn().makeColumnValueSelector(offset)).toList();
        for (; offset.withinBounds(); offset.increment()) {
          System.out.println(json.writeValueAsString(columns.stream().map(column -> column.getObject()).toList()));
        }
      }
    }
  }
}
